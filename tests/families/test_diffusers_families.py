"""Each diffusers family equals the stock library: in Python, from the command, and over HTTP."""

import json
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import omni_core
from omni_core import Omni, explain, optimize
from omni_core.api import InputError
from omni_core.bench.diffusers_case import PROMPT
from omni_core.cli import main
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.ltx2 import seeded as ltx2_seeded
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.integrations.routing import components
from omni_core.planning.work import PipelineShapes
from omni_core.testing.seeded import picture, save_pipeline
from support import error
from support.families import (
    distance,
    http,
    ours,
    pictures_in,
    png,
    read_mp4,
    stock,
    uri,
)
from support.loras import save_lora

STILL = {"width": 96, "height": 64, "num_inference_steps": 2}
CLIP = STILL | {"num_frames": 9}
GUIDED = {"negative_prompt": " "}
TURBO = {"guidance_scale": 0}
SHIFTED = {"flow_shift": 10}

# A builder, its recipe, the request, and what the recipe adds to that.
FAMILIES = {
    "wan": (wan_seeded.text_to_video, "wan", CLIP, {}),
    "wan-i2v": (wan_seeded.image_to_video, "wan-i2v", CLIP | {"input": picture()}, {}),
    "wan-2.2": (
        wan_seeded.two_transformers,
        "wan-2.2",
        CLIP,
        {"guidance_scale": 4, "guidance_scale_2": 3},
    ),
    "qwen-image": (qwen_image_seeded.generation, "qwen-image", STILL, GUIDED),
    "qwen-image-edit": (
        qwen_image_seeded.editing,
        "qwen-image-edit",
        STILL | {"input": picture()},
        GUIDED,
    ),
    "z-image": (z_image_seeded.generation, "z-image", STILL, TURBO),
    "cosmos3": (cosmos3_seeded.generation, "cosmos3", CLIP | {"enable_sound": True}, SHIFTED),
    "sdxl": (stable_diffusion_seeded.sdxl, None, STILL, {}),
    "flux": (flux_seeded.flux, None, STILL, {}),
    "sd3": (stable_diffusion_seeded.sd3, None, STILL, {}),
    "ltx2": (ltx2_seeded.ltx2, None, CLIP | {"height": 96, "max_sequence_length": 128}, {}),
}
RATES = {"cosmos3": (24, 48000), "ltx2": (24, 24000)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A builder's folder."""
    return cache(lambda build: save_pipeline(build, tmp_path_factory.mktemp(build.__name__)))


@pytest.fixture(autouse=True)
def small_edits(monkeypatch):
    """The pipeline enlarges every input to a million pixels, for us and for its own run alike."""
    module = sys.modules[diffusers.QwenImageEditPlusPipeline.__module__]
    monkeypatch.setattr(module, "VAE_IMAGE_SIZE", 96 * 96)


def from_the_command(folder, recipe, options, tmp_path):
    output = tmp_path / ("command.mp4" if "num_frames" in options else "command.png")
    command = ["generate", folder, "--prompt", PROMPT, "--seed", 3, "-o", output]
    command += ["--deploy", recipe] if recipe else []
    for name, value in options.items():
        if name == "input":
            value.save(path := tmp_path / "input.png")
        command += ["--input", path] if name == "input" else ["--option", f"{name}={value}"]
    assert main(list(map(str, command))) == 0
    return output.read_bytes() if "num_frames" in options else [Image.open(output)]


def from_the_server(client, options):
    body = {"prompt": PROMPT, "seed": 3, **options}
    given = body.pop("input", None)
    if "num_frames" in body:
        answer = client.post(
            "/v1/videos/sync", json=body | {"input_reference": given and uri(given)}
        )
        assert answer.status_code == 200, answer.text
        return answer.content
    if given is None:
        return pictures_in(client.post("/v1/images/generations", json=body))
    return pictures_in(client.post("/v1/images/edits", data=body, files={"image": png(given)}))


def attention_kernels(report):
    """For each component of `explain`'s report."""
    found = re.findall(r"^(\w+): platform.*\n  attention\n((?:    .*\n)+)", report + "\n", re.M)
    return {
        name: set(re.findall(r"^    (\S.*?): \d+ call", section, re.M)) for name, section in found
    }


def correlation(a, b):
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_diffusers_everywhere(name, saved, tmp_path):
    build, recipe, options, stated = FAMILIES[name]
    expected = stock(folder := saved(build), **options, **stated)
    with Omni(folder, deploy=recipe) as omni, http(omni, tmp_path) as client:
        assert distance(ours(omni, **options), expected) <= 1
        kernels = attention_kernels(explain(omni))
        assert distance(ours(omni, prompt="the big blue sky", **options), expected) > 1
        made = [from_the_server(client, options)]
    made.append(from_the_command(folder, recipe, options, tmp_path))

    denoisers = [path.name for path in folder.iterdir() if path.name.startswith(("transf", "unet"))]
    for component in denoisers + ["vae"] * (name != "ltx2"):  # LTX-2's has no attention.
        assert "cpu.attention" in kernels[component]
    assert all(names and "not routed" not in names for names in kernels.values()), kernels
    for output in made:
        if "num_frames" not in options:
            assert distance(output, expected) <= 1
            continue
        frames, fps, sound, rate = read_mp4(output)
        assert (fps, rate) == RATES.get(name, (16, None))
        # H.264 keeps the brightness of noise, and little of its colour.
        brightness = np.array([0.299, 0.587, 0.114])
        assert correlation(frames @ brightness, np.stack(expected[:9]) @ brightness) > 0.9
        if rate:
            wanted = expected[9].numpy()
            assert correlation(sound[:, : wanted.shape[1]], wanted) > 0.7


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate"])
@pytest.mark.parametrize(("frames", "padding"), [(3, (0, 1, 1)), (6, (0, 1, 0)), (4, (0, 0, 0))])
def test_a_video_convolution_that_its_caller_pads_is_routed(mode, frames, padding):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv3d(20, 12, 3, padding=padding, padding_mode=mode))
    expected = model(x := torch.randn(2, 20, frames, 9, 14))
    assert error(optimize(model)(x), expected) < 1e-4
    assert "cpu.convolution: 1 call" in explain(model)


def test_the_other_pipelines_have_no_code_of_their_own():
    core = Path(omni_core.__file__).parent
    files = [
        file for part in ("stages", "runtime", "server") for file in (core / part).rglob("*.py")
    ]
    names = re.compile(r"StableDiffusion(XL|3)|Flux\w*Pipeline|LTX")
    assert files
    assert not [file.name for file in files if names.search(file.read_text())]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (ltx2_seeded.ltx2, {"width": 768, "height": 512, "num_frames": 121, "fps": 24}),
        (cosmos3_seeded.generation, {"width": 1280, "height": 720, "num_frames": 189, "fps": 24}),
        (z_image_seeded.generation, {"width": 1024, "height": 1024}),
    ],
)
def test_defaults_that_a_signature_leaves_open_are_known(build, expected, saved):
    with Omni(saved(build)) as omni:
        (stage,) = omni._stages.values()
        assert stage.effective()["default_sampling_params"] == expected
        shapes = PipelineShapes(type(stage.pipeline), components(stage.pipeline))
        assert shapes.vae is stage.pipeline.vae  # And not the one for sound.
    work = shapes.work({})
    assert (work.height, work.frames) == (expected["height"], expected.get("num_frames", 1))


@pytest.mark.parametrize(
    ("build", "kind", "options"),
    [
        (wan_seeded.text_or_image_to_video, "WanImageToVideoPipeline", CLIP),
        (ltx2_seeded.ltx2, "LTX2ImageToVideoPipeline", FAMILIES["ltx2"][2]),
        (cosmos3_seeded.generation, "Cosmos3OmniPipeline", CLIP),
    ],
)
def test_one_checkpoint_starts_from_text_or_a_picture(build, kind, options, saved):
    folder, kind = saved(build), getattr(diffusers, kind)
    with Omni(folder) as omni:
        given = picture(0, options["width"] // 2, options["height"] // 2)
        first = ours(omni, input=given, **options)
        assert distance(first, stock(folder, kind=kind, input=given, **options)) <= 1
        assert distance(ours(omni, **options), stock(folder, **options)) <= 1


def test_an_edit_combines_several_pictures(saved, tmp_path):
    folder, both = saved(qwen_image_seeded.editing), [picture(1), picture(2, 32, 48)]
    with Omni(folder) as omni, http(omni, tmp_path) as client:
        body = {"prompt": PROMPT, "seed": 3, **STILL}
        files = [("image[]", png(image)) for image in both]
        edited = pictures_in(client.post("/v1/images/edits", data=body, files=files))
    assert distance(edited, stock(folder, input=both, **STILL)) <= 1


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (wan_seeded.text_to_video, CLIP | {"input": picture()}, "takes no input picture"),
        (wan_seeded.image_to_video, CLIP, "needs an input picture"),
        (wan_seeded.image_to_video, CLIP | {"input": [picture()] * 2}, "cannot combine 2"),
        (
            wan_seeded.text_or_image_to_video,
            {"input": picture(), "last_image": picture()},
            "`last_image`",
        ),
        (qwen_image_seeded.editing, {}, "may need an input picture"),
        (
            cosmos3_seeded.generation,
            STILL | {"input": picture(), "num_frames": 1},
            "ignores its input",
        ),
    ],
)
def test_what_a_pipeline_would_drop_or_trip_over_is_refused(build, options, message, saved):
    with Omni(saved(build)) as omni, pytest.raises(InputError, match=message):
        ours(omni, **options)


def test_a_guidance_scale_that_the_model_ignores_gives_a_notice(saved):
    with Omni(saved(qwen_image_seeded.generation)) as omni:
        (plain,) = omni.generate(PROMPT, seed=3, guidance_scale=1, **STILL)
        (guided,) = omni.generate(PROMPT, seed=3, guidance_scale=7, **STILL)
    assert not plain.notices
    assert distance(guided.images, plain.images) <= 1
    assert "ignores `guidance_scale`" in guided.notices[0].message


def test_z_image_is_guided_at_a_scale_of_one(saved):
    options = STILL | {"guidance_scale": 1, "negative_prompt": "the big blue sky"}
    with Omni(folder := saved(z_image_seeded.generation)) as omni:
        assert distance(ours(omni, **options), stock(folder, **options)) <= 1


def test_z_image_brings_its_input_to_the_size(saved):
    given, mask = picture(1, 32, 48), Image.new("L", (32, 48), 255)
    with Omni(saved(z_image_seeded.generation), deploy="z-image") as omni:
        for options in ({}, {"mask_image": mask}):
            assert ours(omni, input=given, **STILL, **options)[0].size == (96, 64)


def test_the_recipes_blank_negative_prompt_lets_guidance_be_turned_off(saved):
    with Omni(folder := saved(qwen_image_seeded.generation), deploy="qwen-image") as omni:
        assert distance(ours(omni, true_cfg_scale=1, **STILL), stock(folder, **STILL)) <= 1


@pytest.mark.parametrize("offload", ["none", "module", "layer"])
def test_z_image_switches_loras(offload, saved, tmp_path):
    folder, options, expected = saved(z_image_seeded.generation), STILL | TURBO, {}
    for seed, name in enumerate("ab"):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
        model, path = pipeline.transformer, tmp_path / f"{name}.safetensors"
        for key, delta in save_lora(path, {"transformer": model}, seed)["transformer"].items():
            model.get_parameter(key).add_(delta)
        generator = torch.Generator().manual_seed(3)
        expected[name] = pipeline(PROMPT, generator=generator, **options).images
    with (
        Omni(folder, deploy="z-image", offload=offload) as omni,
        http(omni, tmp_path, lora_dir=str(tmp_path)) as client,
    ):
        base = ours(omni, **options)
        assert distance(ours(omni, lora=tmp_path / "a.safetensors", **options), expected["a"]) <= 1
        served = from_the_server(client, options | {"lora": {"name": "b"}})
        assert distance(served, expected["b"]) <= 1 < distance(served, expected["a"])
        assert ours(omni, **options) == base


@pytest.mark.parametrize("name", ["wan-2.2", "qwen-image-edit", "cosmos3", "ltx2"])
def test_offload_changes_nothing_in_an_accelerators_dtype(name, saved):
    build, recipe, options, _ = FAMILIES[name]
    if name in ("wan-2.2", "cosmos3"):  # A CPU convolves video slowly in bfloat16.
        options = options | {"width": 32, "height": 32, "num_frames": 5}
    made = []
    for offload in ("none", "module", "layer"):
        with Omni(saved(build), deploy=recipe, offload=offload, dtype="bfloat16") as omni:
            made.append(ours(omni, **options))
    assert distance(made[1], made[0]) == distance(made[2], made[0]) == 0


@pytest.fixture
def published_cosmos(saved, tmp_path):
    """With the index that its makers publish: another class name, and a part that is not used.
    Its scheduler has Karras sigmas, and its sound tokenizer no weights for its encoder."""
    folder = shutil.copytree(saved(cosmos3_seeded.generation), tmp_path / "cosmos")
    index = json.loads((folder / "model_index.json").read_text())
    index = {name: entry for name, entry in index.items() if "safety" not in name}
    index["_class_name"] = "Cosmos3OmniDiffusersPipeline"
    index["vision_encoder"] = ["transformers", "Qwen3VLVisionModel"]
    (folder / "model_index.json").write_text(json.dumps(index))
    for name, change in [
        ("scheduler/scheduler_config.json", {"use_karras_sigmas": True}),
        ("sound_tokenizer/config.json", {"encoder_enabled": True, "enc_dim": 4}),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return folder


class Guardrail(torch.nn.Module):
    """Stands in for the makers', whose models are gated."""

    dtype, device = torch.float32, torch.device("cpu")

    def check_text_safety(self, prompt):
        return prompt != "forbidden"

    def check_video_safety(self, frames):
        return None if len(frames) == 5 else frames // 2


def test_cosmos3_as_published_runs_its_guardrail(published_cosmos, saved, tmp_path, monkeypatch):
    module = sys.modules[diffusers.Cosmos3OmniPipeline.__module__]
    monkeypatch.setattr(module, "CosmosSafetyChecker", Guardrail)
    monkeypatch.setattr("omni_core.checkpoints.pipeline.find_spec", lambda name: True)
    frames = stock(saved(cosmos3_seeded.generation), **CLIP, **SHIFTED)
    expected = [frame.point(lambda x: x // 2) for frame in frames]
    with Omni(published_cosmos, deploy="cosmos3") as omni, http(omni, tmp_path) as client:
        for change, message in [
            ({"prompt": "forbidden"}, "unsafe text"),
            ({"num_frames": 5}, "unsafe content"),
            ({"enable_safety_check": False}, "enable_safety_check"),
        ]:
            answer = client.post("/v1/videos/sync", json={"prompt": PROMPT, **CLIP, **change})
            assert (answer.status_code, message in answer.text) == (400, True), answer.text
        assert distance(ours(omni, **CLIP), expected) <= 1
    with Omni(published_cosmos, offload="layer", dtype="bfloat16") as omni:
        assert len(ours(omni, enable_sound=True, **CLIP)) == 10


def test_one_frame_can_be_saved_as_a_picture(saved, tmp_path):
    folder, output = saved(cosmos3_seeded.generation), tmp_path / "still.png"
    command = ["generate", str(folder), "--prompt", PROMPT, "--seed", "3", "-o", str(output)]
    assert main([*command, "--size", "96x64", "--steps", "2", "--frames", "1"]) == 0
    assert distance([Image.open(output)], stock(folder, num_frames=1, **STILL)) <= 1
    assert main([*command, "--size", "96x64", "--frames", "5"]) == 2


@pytest.mark.parametrize(
    ("module", "extra"), [("cosmos_guardrail", "cosmos"), ("torchvision", "vision")]
)
def test_a_missing_extra_is_named_and_planning_goes_on(
    module, extra, published_cosmos, saved, monkeypatch, capsys
):
    folder = str(published_cosmos if extra == "cosmos" else saved(qwen_image_seeded.editing))
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["plan", folder, "--size", "96x64", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["stages"][0]["expected_peak_bytes"] > 0
    assert main(["generate", folder, "--prompt", PROMPT]) == 2
    assert f"Install `omni-core[{extra}]`" in capsys.readouterr().err
