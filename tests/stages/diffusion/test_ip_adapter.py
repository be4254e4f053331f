"""IP-Adapters give stock diffusers' pictures. All the weights are seeded stand-ins."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from omni_core import Omni, optimize
from omni_core.cli import main
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.stable_diffusion import seeded
from omni_core.plugin import InputError
from omni_core.testing.seeded import picture, save_pipeline
from support import adapters, models
from support.adapters import FAST, distance, omni_pictures, stock_pictures
from support.command import generate
from support.families import http, pictures_in, uri
from support.hub import mock_hub
from support.loras import save_dora

pytestmark = pytest.mark.filterwarnings("ignore")

STYLE, FACE, SCENE = picture(1), picture(2), picture(3, 32, 32)


def load_stock(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    """A model, and a repository of adapters for it that is laid out as h94/IP-Adapter is."""
    root = tmp_path_factory.mktemp("ip")
    stock = load_stock(folder := save_pipeline(seeded.sdxl, root / "sdxl"))
    plain = stock_pictures(stock)
    shelf = root / "adapters/models"
    basic = adapters.save_unet_adapter(shelf / "basic.safetensors", stock.unet)
    plus = adapters.save_unet_adapter(shelf / "plus.bin", stock.unet, plus=True)
    adapters.save_encoder(shelf / "image_encoder")
    stock.load_ip_adapter(str(shelf.parent), "models", basic.name)
    stock.set_ip_adapter_scale(0.6)
    STYLE.save(style := root / "style.png")
    styled = stock_pictures(stock, ip_adapter_image=STYLE)
    assert distance(styled, plain) > 20
    return SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def omni(sdxl):
    with Omni(sdxl.folder, ip_adapter={"path": sdxl.basic, "scale": 0.6}) as omni:
        yield omni


def test_a_picture_in_any_form_guides_only_its_own_request(sdxl, omni):
    two = stock_pictures(sdxl.stock, seeds=(3, 4), ip_adapter_image=STYLE)
    assert distance(omni_pictures(omni, n=2, ip_adapter_image=STYLE), two) <= 1
    assert distance(omni_pictures(omni, n=2)[:1], sdxl.plain) <= 1
    for source in (sdxl.style, sdxl.style.read_bytes()):
        assert distance(omni_pictures(omni, ip_adapter_image=source), sdxl.styled) <= 1
    both = stock_pictures(sdxl.stock, ip_adapter_image=[[STYLE, FACE]])
    assert distance(omni_pictures(omni, ip_adapter_image=[STYLE, FACE]), both) <= 1


def test_requests_with_their_own_scales_run_at_once(sdxl, omni):
    scales = [1.2, {"up": {"block_0": [0, 1]}, "mid": 0.5}, 0.6]
    expected = [sdxl.plain]
    for scale in scales:
        sdxl.stock.set_ip_adapter_scale(scale)
        expected.append(stock_pictures(sdxl.stock, ip_adapter_image=STYLE))
    requests = [{}, *({"ip_adapter_image": STYLE, "ip_adapter_scale": x} for x in scales)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda options: omni_pictures(omni, **options), requests))
    assert distance(found, expected) <= 1 < distance(expected[1], expected[2])


@pytest.mark.parametrize("is_masked", [False, True])
def test_with_an_input_picture(sdxl, omni, is_masked):
    options = {"ip_adapter_image": STYLE, "strength": 1.0}
    auto = diffusers.AutoPipelineForImage2Image
    if is_masked:
        options["mask_image"] = Image.new("L", SCENE.size, 255)
        auto = diffusers.AutoPipelineForInpainting
    expected = stock_pictures(auto.from_pipe(sdxl.stock), image=SCENE, **options)
    assert distance(omni_pictures(omni, input=SCENE, **options), expected) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ip_adapter_scale": 1}, "no effect without `ip_adapter_image`"),
        ({"ip_adapter_image": STYLE, "ip_adapter_scale": [1, 1]}, "2 `ip_adapter_scale` values"),
        ({"ip_adapter_image": STYLE, "ip_adapter_scale": float("nan")}, "must be a number"),
        ({"ip_adapter_image": STYLE, "ip_adapter_scale": {"up": {"block_1": 1}}}, "up.block_1,"),
        ({"ip_adapter_image": []}, "0 pictures"),
    ],
)
def test_requests_that_are_refused(omni, options, message):
    with pytest.raises(InputError, match=message):
        omni_pictures(omni, **options)


def test_two_adapters_with_a_controlnet_under_offload(sdxl, tmp_path):
    stock = load_stock(sdxl.folder)
    controlnet = models.shaken(
        diffusers.ControlNetModel.from_unet(
            stock.unet, conditioning_embedding_out_channels=(8,) * 4
        )
    )
    controlnet.save_pretrained(tmp_path)
    stock = diffusers.StableDiffusionXLControlNetPipeline.from_pipe(stock, controlnet=controlnet)
    stock.load_ip_adapter(str(sdxl.shelf.parent), "models", [sdxl.basic.name, sdxl.plus.name])
    stock.set_ip_adapter_scale([0.3, 0.8])
    expected = stock_pictures(stock, image=SCENE, ip_adapter_image=[STYLE, FACE])
    settings = {"ip_adapter": [sdxl.basic, sdxl.plus], "ip_adapter_scale": [0.3, 0.8]}
    settings |= {"components": {"controlnet": tmp_path}, "allow_pickle": True, "offload": "layer"}
    with Omni(sdxl.folder, **settings) as omni:
        found = omni_pictures(omni, control_image=SCENE, ip_adapter_image=[STYLE, FACE])
        assert distance(found, expected) <= 1
        stock.set_ip_adapter_scale([0, 0])
        off = stock_pictures(stock, image=SCENE, ip_adapter_image=[STYLE, FACE])
        assert distance(omni_pictures(omni, control_image=SCENE), off) <= 1


def test_flux_with_an_encoder_that_is_named(tmp_path):
    stock = load_stock(folder := save_pipeline(flux_seeded.flux, tmp_path / "flux"))
    short = {"max_sequence_length": 16}
    plain = stock_pictures(stock, **short)
    file = adapters.save_flux_adapter(tmp_path / "ip_adapter.safetensors", stock.transformer)
    encoder = adapters.save_encoder(tmp_path / "clip", "whole clip")
    stock.load_ip_adapter(str(tmp_path), file.name, "", str(encoder), "", torch.float32)
    options = {"ip_adapter_image": STYLE, "true_cfg_scale": 2.0, "negative_prompt": "a", **short}
    expected = stock_pictures(stock, seeds=(3, 4), **options)
    with pytest.raises(
        InputError, match=r"no folder image_encoder beside it.*--ip-adapter-encoder"
    ):
        Omni(folder, ip_adapter=file)
    with Omni(folder, ip_adapter=file, ip_adapter_encoder=encoder, offload="layer") as omni:
        assert distance(omni_pictures(omni, n=2, **options), expected) <= 1
        assert distance(omni_pictures(omni, n=2, **short)[:1], plain) <= 1
        guided = omni_pictures(omni, ip_adapter_image=STYLE, **short)
    assert distance(guided, plain) > 20


def test_sd3(tmp_path):
    stock = load_stock(folder := save_pipeline(seeded.sd3, tmp_path / "sd3"))
    short = {"max_sequence_length": 16}
    plain = stock_pictures(stock, **short)
    file = adapters.save_sd3_adapter(tmp_path / "ip-adapter.safetensors", stock.transformer)
    encoder = adapters.save_encoder(tmp_path / "image_encoder", "siglip")
    stock.register_modules(
        image_encoder=transformers.SiglipVisionModel.from_pretrained(encoder),
        feature_extractor=transformers.SiglipImageProcessor(size={"height": 28, "width": 28}),
    )
    stock.load_ip_adapter(str(tmp_path), file.name)
    stock.set_ip_adapter_scale(1.0)
    expected = stock_pictures(stock, seeds=(3, 4), ip_adapter_image=STYLE, **short)
    with Omni(folder, ip_adapter=file, offload="layer") as omni:
        assert distance(omni_pictures(omni, n=2, ip_adapter_image=STYLE, **short), expected) <= 1
        assert distance(omni_pictures(omni, **short), plain) <= 1 < distance(expected[:1], plain)
        with pytest.raises(InputError, match="no negative scale"):
            omni_pictures(omni, ip_adapter_image=STYLE, ip_adapter_scale=-1)


def test_a_loaded_pipeline_brings_its_own_adapter_and_scale(sdxl, tmp_path):
    pipeline = models.stable_diffusion_pipeline()
    plain = stock_pictures(pipeline)
    file = adapters.save_unet_adapter(tmp_path / "sd.safetensors", pipeline.unet)
    adapters.save_encoder(tmp_path / "image_encoder")
    with Omni(deepcopy(pipeline)) as omni, pytest.raises(InputError, match="none is loaded"):
        omni_pictures(omni, ip_adapter_image=STYLE)
    pipeline.load_ip_adapter(str(tmp_path), "", file.name)
    pipeline.set_ip_adapter_scale(0.4)
    guided = stock_pictures(pipeline, ip_adapter_image=STYLE)
    with Omni(pipeline) as omni:
        assert distance(omni_pictures(omni, ip_adapter_image=STYLE), guided) <= 1
        assert distance(omni_pictures(omni), plain) <= 1 < distance(guided, plain)
    assert distance(stock_pictures(pipeline, ip_adapter_image=STYLE), guided) <= 1


def test_the_commands_with_files_from_the_hub(sdxl, tmp_path, monkeypatch, capsys):
    def planned(*flags):
        assert main(["plan", str(sdxl.folder), "--json", "--offload", "none", *flags]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["memory_estimate"]["weight_bytes"]

    flags = "--ip-adapter", "h94/IP-Adapter/models/basic.safetensors", "--ip-adapter-scale", "0.6"
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("h94/IP-Adapter", sdxl.shelf.parent)
        added = [*load_file(sdxl.basic).values(), *sdxl.stock.image_encoder.parameters()]
        assert planned(*flags) - planned() == pytest.approx(
            4 * sum(map(torch.numel, added)), rel=0.01
        )
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        request = "--prompt", "a cat", "--seed", 3, "--size", "32x32", "--steps", 2
        request += "--option", f"ip_adapter_image={sdxl.style}", "-o", tmp_path / "out.png"
        assert generate(sdxl.folder, *flags, *request, "--quantization", "int8") == 0
        assert not hub.asked_for("*.bin")
    found = [Image.open(tmp_path / "out.png")]
    assert distance(found, sdxl.styled) < distance(sdxl.plain, sdxl.styled) / 4


def test_over_http_from_a_deploy_file_with_a_dora_for_one_request(sdxl, tmp_path):
    stage = {"stage_id": 0, "model": str(sdxl.folder), "ip_adapter": str(sdxl.basic)}
    (file := tmp_path / "deploy.yaml").write_text(json.dumps({"stages": [stage]}))
    save_dora(dora := tmp_path / "dora.safetensors", load_stock(sdxl.folder).unet)
    options = {"ip_adapter_image": STYLE, "ip_adapter_scale": 0.6}
    with Omni(deploy=file) as omni, http(omni, sdxl.folder, lora_dir=tmp_path) as client:

        def ask(**fields):
            body = {"prompt": "a cat", "seed": 3} | FAST | options | fields
            return client.post("/v1/images/generations", json=body)

        adapted = omni_pictures(omni, lora=dora, **options)
        assert distance(pictures_in(ask(ip_adapter_image=uri(STYLE))), sdxl.styled) <= 1
        found = pictures_in(ask(ip_adapter_image=[uri(STYLE)], lora="dora"))
        assert distance(found, adapted) <= 1 < distance(adapted, sdxl.styled)
        assert ask(ip_adapter_image=str(sdxl.style)).status_code == 400
        (tmp_path / "page.safetensors").write_text("<!DOCTYPE html>")
        refusal = ask(ip_adapter_image=uri(STYLE), lora="page").json()["error"]["message"]
        assert refusal.startswith("Cannot use the LoRA page.safetensors. It is truncated")


def test_optimize_says_where_an_adapter_goes(sdxl):
    with pytest.raises(InputError, match=r"`ip_adapter` is for a model that omni loads"):
        optimize(sdxl.stock, ip_adapter=sdxl.basic)
    with pytest.raises(TypeError, match="ofload"):
        optimize(sdxl.stock, ofload="layer")


def test_settings_that_are_refused_before_loading(sdxl, tmp_path, capsys):
    def refusal(*flags, model=sdxl.folder):
        assert main(["plan", str(model), *map(str, flags)]) != 0
        return "".join(capsys.readouterr())

    def changed(tensors):
        save_file(tensors, path := tmp_path / "changed.safetensors")
        return "--ip-adapter", path

    shutil.copytree(sdxl.shelf / "image_encoder", tmp_path / "image_encoder")
    tensors, adapter = load_file(sdxl.basic), ("--ip-adapter", sdxl.basic)
    other = adapters.save_unet_adapter(tmp_path / "sd.safetensors", models.conditional_unet())
    assert "sd.safetensors does not fit" in refusal(*adapter, "--ip-adapter", other)
    assert "--allow-pickle" in refusal("--ip-adapter", sdxl.plus)
    assert "not an IP-Adapter" in refusal(*changed({"a.lora_up.weight": torch.ones(2)}))
    assert "FaceID" in refusal(*changed(tensors | {"image_proj.proj.0.weight": torch.ones(2)}))
    assert "has room for" in refusal(*changed(tensors | {"ip_adapter.99.x": torch.ones(2)}))
    narrow = adapters.save_encoder(tmp_path / "narrow", pooled=8)
    assert "width 12, and the image encoder gives 8" in refusal(
        *adapter, "--ip-adapter-encoder", narrow
    )
    assert "Give `ip_adapter` too" in refusal("--ip-adapter-encoder", narrow)
    assert "has an IP-Adapter" in refusal(*adapter, "--cfg-parallel-size", 2)
    models.ddpm_pipeline().save_pretrained(tmp_path / "ddpm")
    assert "DDPMPipeline takes no IP-Adapter" in refusal(*adapter, model=tmp_path / "ddpm")
