"""ControlNets that `components` adds, against diffusers' own pipelines for them."""

import inspect
import json
import re
from functools import cache
from types import SimpleNamespace

import diffusers
import pytest
import torch

from omni_core import Omni, explain
from omni_core.api import InputError
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.cli import main
from omni_core.config.settings import Settings
from omni_core.families.flux import seeded as flux
from omni_core.families.qwen_image import seeded as qwen_image
from omni_core.families.stable_diffusion import seeded as stable_diffusion
from omni_core.families.wan import seeded as wan
from omni_core.integrations.routing import components
from omni_core.testing import seeded
from support import single_files as files
from support.quantized_files import formats_in
from support.single_files import assert_same_picture, omni_pixels, stock_pixels
from support.tiny import edit_json

EDGES, DEPTH, PHOTO = (seeded.picture(seed, 64, 64) for seed in range(3))
MASK = seeded.picture(3, 4, 4).convert("L").point(lambda v: 255 * (v > 127)).resize((64, 64), 0)
BUILDERS = {
    "sd15": (files.sd15, "ControlNetModel"),
    "sdxl": (stable_diffusion.sdxl, "ControlNetModel"),
    "sd3": (stable_diffusion.sd3, "SD3ControlNetModel"),
    "flux": (flux.flux, "FluxControlNetModel"),
    "qwen": (qwen_image.generation, "QwenImageControlNetModel"),
}
UNION = {
    "conditioning_embedding_out_channels": (8, 8, 8, 8),
    "num_trans_channel": 32,
    "num_proj_channel": 32,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = seeded.save_pipeline(BUILDERS[family][0], tmp_path_factory.mktemp(family))
        stock = diffusers.DiffusionPipeline.from_pretrained(folder)
        return SimpleNamespace(folder=str(folder), stock=stock, net_class=BUILDERS[family][1])

    return save


def controlnet_for(model, seed=1, class_name=None, **changes):
    net_class = getattr(diffusers, class_name or model.net_class)
    denoiser = model.stock.components.get("unet") or model.stock.transformer
    accepted = inspect.signature(net_class).parameters
    config = {key: value for key, value in denoiser.config.items() if key in accepted}
    torch.manual_seed(seed)
    return files.reseeded(net_class(**config | changes), seed)


def folder_of(net, path):
    net.save_pretrained(path)
    return str(path)


def stock_with(model, class_name, net):
    form = getattr(diffusers, class_name)
    accepted = inspect.signature(form).parameters
    shared = {name: each for name, each in model.stock.components.items() if name in accepted}
    return form(**shared, controlnet=net)


@pytest.fixture(scope="module")
def controlled(saved, tmp_path_factory):
    """Stable Diffusion 1.5, with a ControlNet from a file in the original layout."""
    model = saved("sd15")
    tensors = files.ldm_unet(controlnet_for(model), "control_model.")
    folder = tmp_path_factory.mktemp("control")
    file = files.save(tensors, folder / "canny.safetensors", torch.float16)
    controlnet_for(model).save_config(folder / "config")
    net = diffusers.ControlNetModel.from_single_file(
        str(file), config=str(folder / "config"), dtype=torch.float32
    )
    with Omni(model.folder, components={"controlnet": file}, offload="layer") as omni:
        yield SimpleNamespace(omni=omni, model=model, net=net, file=file)


@pytest.mark.parametrize(
    ("task", "ours", "theirs"),
    [
        ("", {"input": EDGES}, {"image": EDGES}),
        (
            "",
            {"control_image": EDGES, "controlnet_conditioning_scale": 2, "guess_mode": True},
            {"image": EDGES, "controlnet_conditioning_scale": 2.0, "guess_mode": True},
        ),
        ("Img2Img", {"input": PHOTO, "control_image": EDGES, "strength": 0.9}, {"image": PHOTO}),
        ("Inpaint", {"input": PHOTO, "control_image": EDGES, "mask_image": MASK}, {"image": PHOTO}),
    ],
)
def test_the_pictures_choose_the_pipeline(controlled, task, ours, theirs):
    class_name = f"StableDiffusionControlNet{task}Pipeline"
    stock = stock_with(controlled.model, class_name, controlled.net)
    if task:
        theirs = {name: value for name, value in ours.items() if name != "input"} | theirs
    assert_same_picture(omni_pixels(controlled.omni, **ours), stock_pixels(stock, **theirs))


def test_a_request_that_does_not_suit_the_controlnet_is_refused(controlled):
    for options, message in (
        ({}, "Give its control picture as the input"),
        ({"input": [EDGES, DEPTH]}, "2 control pictures, and the model has 1"),
        ({"input": PHOTO, "mask_image": MASK}, "control picture as the option `control_image`"),
        ({"input": EDGES, "controlnet_conditioning_scale": [1, 1]}, "2 values for 1"),
        ({"input": EDGES, "controlnet_conditioning_scale": "high"}, "must be a number"),
        ({"input": EDGES, "strength": 0.5}, "strength"),
    ):
        with pytest.raises(InputError, match=message):
            omni_pixels(controlled.omni, **options)


def test_the_plan_counts_a_controlnet_and_refuses_what_cannot_divide_it(controlled, capsys):
    def plan(*flags):
        status = main(["plan", controlled.model.folder, "--json", "--offload", "none", *flags])
        output = capsys.readouterr()
        return json.loads(output.out)["stages"][0] if status == 0 else output.err

    flags = ["--component", f"controlnet={controlled.file}"]
    plain, added = plan(), plan(*flags)
    net_bytes = sum(parameter.nbytes for parameter in controlled.net.parameters())
    assert added["weight_bytes"] - plain["weight_bytes"] == net_bytes
    assert added["expected_peak_bytes"] >= plain["expected_peak_bytes"] + net_bytes
    assert "StableDiffusionControlNetPipeline has no" in plan(*flags, "--cfg-parallel-size", "2")


def test_several_controlnets_each_read_their_picture(saved, tmp_path):
    model = saved("sdxl")
    small = {"down_block_types": ("DownBlock2D",) * 2, "mid_block_type": "UNetMidBlock2D"}
    nets = [controlnet_for(model, 1), controlnet_for(model, 2, **small), controlnet_for(model, 3)]
    sources = [
        files.save(files.ldm_unet(nets[0], ""), tmp_path / "original.safetensors"),
        files.save(nets[1].state_dict(), tmp_path / "small.safetensors"),
        folder_of(nets[2], tmp_path / "folder"),
    ]
    stock = stock_with(model, "StableDiffusionXLControlNetPipeline", nets)
    options = {"controlnet_conditioning_scale": [1.0, 0.5, 0.8], "control_guidance_end": 0.5}
    with Omni(model.folder, components={"controlnet": sources}, offload="module") as omni:
        ours = omni_pixels(omni, input=[EDGES, DEPTH, PHOTO], **options)
        # The two take turns at every step, and must not evict each other.
        assert re.search(r"unet.*module offload, 1 loads", str(explain(omni)))
    assert_same_picture(ours, stock_pixels(stock, image=[EDGES, DEPTH, PHOTO], **options))


def test_a_union_controlnet_needs_its_modes(saved, tmp_path):
    model = saved("sdxl")
    net = controlnet_for(model, class_name="ControlNetUnionModel", **UNION)
    folder = folder_of(net, tmp_path / "union")
    edit_json(tmp_path / "union/config.json", _class_name="ControlNetModel")  # As it is published.
    stock = stock_with(model, "StableDiffusionXLControlNetUnionPipeline", net)
    with Omni(model.folder, components={"controlnet": folder}) as omni:
        for mode in ({}, {"control_mode": 6}):
            with pytest.raises(InputError, match="Give `control_mode`, from 0 to 5"):
                omni_pixels(omni, input=EDGES, **mode)
        ours = omni_pixels(omni, input=[EDGES, DEPTH], control_mode=[3, 1])
    theirs = stock_pixels(stock, control_image=[EDGES, DEPTH], control_mode=[3, 1])
    assert_same_picture(ours, theirs)


@pytest.mark.parametrize(
    ("family", "class_name", "changes", "options"),
    [
        ("flux", "FluxControlNetPipeline", {"num_mode": 3}, {"control_mode": 2}),
        ("sd3", "StableDiffusion3ControlNetPipeline", {"num_layers": 1}, {}),
        ("qwen", "QwenImageControlNetPipeline", {"num_layers": 1}, {}),
        ("qwen", "QwenImageControlNetInpaintPipeline", {"extra_condition_channels": 4}, {}),
    ],
)
def test_a_transformers_controlnet_is_described_by_its_file(
    saved, tmp_path, family, class_name, changes, options
):
    model = saved(family)
    net = controlnet_for(model, **changes)
    file = files.save(net.state_dict(), tmp_path / "control.safetensors")
    stock = stock_with(model, class_name, net)
    ours, theirs = ({"mask_image": MASK}, {"control_mask": MASK})
    if "Inpaint" not in class_name:
        ours = theirs = {}
    with Omni(model.folder, components={"controlnet": file}, offload="layer") as omni:
        pixels = omni_pixels(omni, input=EDGES, **options, **ours)
    assert_same_picture(pixels, stock_pixels(stock, control_image=EDGES, **options, **theirs))


def test_a_controlnet_is_quantized_when_it_is_named(saved, tmp_path):
    model = saved("flux")
    nets = [controlnet_for(model, seed) for seed in (1, 2)]
    sources = [folder_of(net, tmp_path / str(index)) for index, net in enumerate(nets)]
    stock = stock_with(model, "FluxControlNetImg2ImgPipeline", nets)
    options = {"control_image": [EDGES, DEPTH], "strength": 1.0}
    settings = {"components": {"controlnet": sources}, "quantization": {"controlnet": "int8"}}
    with Omni(model.folder, **settings) as omni:
        models = components(omni)
        assert formats_in(models["controlnet"])
        assert not formats_in(models["transformer"])
        ours = omni_pixels(omni, input=PHOTO, **options)
    each = {"controlnet_conditioning_scale": [1.0, 1.0], "control_mode": [None, None]}
    assert abs(ours - stock_pixels(stock, image=PHOTO, **options, **each)).mean() < 1


def test_a_controlnet_that_does_not_fit_is_refused(saved, controlled, tmp_path):
    def refuses(folder, sources, message):
        with pytest.raises(InputError, match=message):
            Checkpoint(str(folder), Settings(components={"controlnet": sources}))

    folder = folder_of(controlled.net, tmp_path / "net")
    refuses(saved("sdxl").folder, folder, "cross_attention_dim is 32, and must be 64")
    refuses(saved("sdxl").folder, str(controlled.file), "does not fit as the controlnet")
    refuses(saved("flux").folder, folder, "class is ControlNetModel, and must be FluxControlNet")
    refuses(wan.save_checkpoint(tmp_path / "wan"), folder, "no form of WanPipeline")
    folder = folder_of(controlnet_for(saved("qwen")), tmp_path / "qwen")
    refuses(saved("qwen").folder, (folder, folder), "runs only one ControlNet")
