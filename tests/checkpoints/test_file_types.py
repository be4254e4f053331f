"""Every kind of file that diffusers knows is told by its header, and converts as it does there."""

import json
from math import prod

import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file_utils import CHECKPOINT_KEY_NAMES as KEYS
from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS as PATHS

from omni_core.api import InputError
from omni_core.checkpoints.single_file import SingleFile
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.config.settings import Settings
from omni_core.internals.loading import single_file_converter
from support import makers_names, single_files
from support.single_files import DENOISER
from sweep.cases import all_cases
from sweep.parts import build


def named(*types, shape=(1,)):
    """diffusers' telling keys. A list of them has one name in several forms."""
    keys = (KEYS[each] if isinstance(KEYS[each], str) else KEYS[each][0] for each in types)
    return {key.removeprefix(DENOISER): shape for key in keys}


def all_named(name, first=(1,)):
    return dict.fromkeys(KEYS[name], (1,)) | {KEYS[name][0]: first}


def unet(channels=4):
    return {"input_blocks.0.0.weight": (1, channels, 1, 1)}


def flux(channels):
    return named("flux") | {"guidance_in.in_layer.bias": (1,), "img_in.weight": (1, channels)}


def wan(width, channels=16):
    return named("wan") | {"patch_embedding.weight": (width, channels, 1, 1, 1)}


V2, SD3 = named("v2", shape=(1, 1024)), named("sd3", shape=(9216,))
XL = {"label_emb.0.0.weight": (1, 2816)}
LTX = named("ltx-video")
DENOISERS = {
    "v1": unet(),
    "v2": unet() | V2,
    "inpainting": unet(9),
    "inpainting_v2": unet(9) | V2,
    "instruct-pix2pix": unet(8),
    "upscale": unet(7) | named("upscale"),
    "xl_base": unet() | XL,
    "xl_inpaint": unet(9) | XL,
    "xl_refiner": unet() | {"label_emb.0.0.weight": (1, 2560)},
    "playground-v2-5": unet() | XL | {"/edm_mean": (1,)},
    "stable_cascade_stage_b": named("stable_cascade_stage_b", shape=(1, 640)),
    "stable_cascade_stage_b_lite": named("stable_cascade_stage_b", shape=(1, 576)),
    "stable_cascade_stage_c": named("stable_cascade_stage_c", shape=(2048, 1)),
    "stable_cascade_stage_c_lite": named("stable_cascade_stage_c", shape=(1536, 1)),
    "sd3": SD3 | {"pos_embed": (1, 36864, 1)},
    "sd35_medium": SD3 | {"pos_embed": (1, 147456, 1)},
    "sd35_large": named("sd3", "sd35_large"),
    "auraflow": all_named("auraflow"),
    "flux-dev": flux(64),
    "flux-fill": flux(384),
    "flux-depth": flux(128),
    "flux-schnell": named("flux"),
    "flux-2-dev": named("flux", "flux2"),
    "flux-3-image": named("flux3"),
    "flux-3-image-distilled": named("flux3", "flux3-distilled"),
    "chroma": named("flux", "chroma"),
    "ltx-video": LTX,
    "ltx-video-0.9.1": LTX
    | {"/vae.decoder.last_time_embedder.timestep_embedder.linear_1.weight": (1, 1)},
    "ltx-video-0.9.5": LTX
    | {"/vae.encoder.conv_in.conv.bias": (1,), "/vae.encoder.conv_out.conv.weight": (1, 2048)},
    "ltx-video-0.9.7": LTX | {"transformer_blocks.47.scale_shift_table": (1,)},
    "ltx2-dev": LTX | named("ltx2") | {"audio_patchify_proj.weight": (1, 1)},
    "wan-t2v-1.3B": wan(1536),
    "wan-t2v-14B": wan(5120),
    "wan-i2v-14B": wan(5120, 36),
    "wan-animate-14B": wan(5120, 36) | named("wan_animate"),
    "wan-vace-1.3B": wan(1536) | named("wan_vace"),
    "wan-vace-14B": wan(5120) | named("wan_vace"),
    "sana": all_named("sana"),
    "z-image-turbo": named("z-image-turbo", "lumina2"),
    **{
        name: named(name)
        for name in ("mochi-1-preview", "hunyuan-video", "lumina2", "hidream", "qwen-image-2.1")
    },
    "krea2": named("krea2"),
    "minimax-h3": named("minimax-h3"),
    **{
        f"cosmos-{version}-{task}-{size}": all_named(f"cosmos-{version}", (width, channels))
        for version, first_task, small, small_width in (
            ("1.0", "t2w", "7B", 4096),
            ("2.0", "t2i", "2B", 2048),
        )
        for task, channels in ((first_task, 68), ("v2w", 72))
        for size, width in ((small, small_width), ("14B", 5120))
    },
}
"""By diffusers' name for a type, its tensors' shapes. A name after "/" is not the denoiser's."""


def header_only(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [end, end + 2 * prod(shape)],
        }
        end += 2 * prod(shape)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))
    return str(path)


def opened(tmp_path, name, prefix="", **settings):
    shapes = {
        key[1:] if key.startswith("/") else prefix + key: shape
        for key, shape in DENOISERS[name].items()
    }
    if not prefix:  # A part is known by its matrices.
        shapes["other.weight"] = (1, 1)
    file = header_only(tmp_path / "model.safetensors", shapes)
    return SingleFile(file, Settings(**settings), download=False)


def test_each_type_that_diffusers_knows_gets_its_base(tmp_path):
    parts = ("animatediff", "autoencoder", "controlnet")
    assert DENOISERS.keys() == {name for name in PATHS if not any(x in name for x in parts)}
    expected = {name: PATHS[name]["pretrained_model_name_or_path"] for name in DENOISERS}
    for prefix in ("", DENOISER):
        assert {name: opened(tmp_path, name, prefix).base for name in DENOISERS} == expected


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (named("animatediff", "animatediff_v2"), "motion module.*motion_adapter=FILE"),
        (named("animatediff", "animatediff_rgb"), "is a ControlNet"),
        (named("z-image-turbo-controlnet"), "is a ControlNet"),
        (named("autoencoder-dc") | {"decoder.a.weight": (1, 1, 1, 1)}, "is a VAE"),
        (named("wan_vae", shape=(1, 1, 1, 1)), "is a VAE"),
    ],
)
def test_the_types_that_are_no_denoiser_say_what_they_are(tmp_path, shapes, message):
    with pytest.raises(InputError, match=message):
        SingleFile(header_only(tmp_path / "a.safetensors", shapes), Settings(), download=False)


def test_a_base_that_may_be_a_look_alikes_is_said_to_be_a_guess(tmp_path):
    for name in ("flux-dev", "wan-t2v-14B", "z-image-turbo", "v2"):
        (notice,) = (file := opened(tmp_path, name)).notices()
        assert file.base in notice.message
        assert str(tmp_path) not in notice.message
        assert not opened(tmp_path, name, base_model=file.base).notices()
    assert not opened(tmp_path, "v1").notices()

    for stated, base in (("v", "stable-diffusion-2-1"), ("eps", "stable-diffusion-2-1-base")):
        (tmp_path / "model.yml").write_text(f"model: {{params: {{parameterization: {stated}}}}}")
        file = opened(tmp_path, "v2")
        assert (file.base, file.notices()) == (f"stabilityai/{base}", [])
    for text, message in (("model: {params: {parameterization: x0}}", "'x0'"), ("", "is empty")):
        (tmp_path / "model.yml").write_text(text)
        with pytest.raises(InputError, match=message):
            opened(tmp_path, "v2")


# diffusers' converters assume these numbers of the real models.
NARROWED = {
    "Chroma": ("chroma_transformer_checkpoint", {3072: 32}),
    "HunyuanVideo": ("hunyuan_video_transformer", {3072: 32}),
    "Lumina2": ("lumina2", {2304: 32, 768: 32}),
    "Mochi": ("mochi_transformer_checkpoint", {48: 2}),
}
WRITERS = {
    "AuraFlow": makers_names.aura_flow,
    "Chroma": makers_names.chroma,
    "Cosmos2TextToImage": makers_names.cosmos2,
    "Flux2": makers_names.flux2,
    "HiDreamImage": makers_names.unchanged,
    "HunyuanVideo": makers_names.hunyuan_video,
    "Krea2": makers_names.krea2,
    "LTX": makers_names.ltx,
    "LTX2": makers_names.ltx2,
    "Lumina2": makers_names.lumina2,
    "Mochi": makers_names.mochi,
    "QwenImage21": makers_names.qwen_image21,
    "Sana": makers_names.sana,
    "WanVACE": makers_names.wan_vace,
    "ZImage": makers_names.z_image,
}


def with_constants(code, changes):
    constants = [
        with_constants(each, changes) if isinstance(each, type(code)) else changes.get(each, each)
        for each in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", WRITERS)
def test_a_denoiser_in_its_makers_layout_loads_as_diffusers_converts_it(
    family, tmp_path, monkeypatch
):
    if family in NARROWED:
        name, changes = NARROWED[family]
        convert = getattr(single_file_utils, f"convert_{name}_to_diffusers")
        monkeypatch.setattr(convert, "__code__", with_constants(convert.__code__, changes))
    (case,) = (case for case in all_cases() if case.name == f"{family}Pipeline")
    model = single_files.reseeded(build(case.parts["transformer"], "transformer"))
    model.save_config(tmp_path)
    tensors, expected = WRITERS[family](model), model.state_dict()
    bare = single_files.renamed(tensors, {r"^model\.(diffusion_model\.)?": ""})
    stock = single_file_converter(model)(bare)
    torch.testing.assert_close({name: stock[name] for name in expected}, dict(expected))

    # Many files have a VAE too, whatever marks their denoiser.
    tensors["vae.decoder.conv_in.weight"] = torch.ones(1, 1, 1, 1)
    path = single_files.save(tensors, tmp_path / "model.safetensors")
    file = SingleFile(str(path), Settings(base_model=str(tmp_path)), download=True)
    own = {"transformer": StoredModel(type(model), tmp_path, [])}
    stored = file.models_for(own, elsewhere=())["transformer"]
    assert stored.skeleton(torch.float32) is not None
    torch.testing.assert_close(stored.load(torch.float32).state_dict(), expected)
