"""Models that are one file, against diffusers' `from_single_file`."""

import json
import shutil
import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from PIL import Image

from omni_core import Omni
from omni_core.api import InputError
from omni_core.checkpoints.known_vaes import KNOWN_VAES
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.checkpoints.single_file import SingleFile
from omni_core.cli import main
from omni_core.config.settings import Settings
from omni_core.families.flux import seeded as flux
from omni_core.families.wan import seeded as wan
from omni_core.runtime.recognition import kinds_of
from omni_core.testing import seeded
from omni_core.weights.memory.pages import is_mapped
from omni_core.weights.offload.weight import weight_of
from support import single_files as files
from support.command import generate
from support.hub import mock_hub
from support.quantized_files import (
    formats_in,
    round_like_gguf,
    write_gguf,
    write_language_model,
)
from support.single_files import assert_same_picture, omni_pixels, stock_pixels

SD15 = "stable-diffusion-v1-5/stable-diffusion-v1-5"
BUILDERS = {
    "sd15": files.sd15,
    "sdxl": files.sdxl,
    "sd3": files.sd3,
    "flux": flux.flux,
    "wan": wan.text_to_video,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's pipeline folder, and a half-precision file of a fine-tune of all its models."""

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        base = seeded.save_pipeline(BUILDERS[family], folder / "base")
        tuned = diffusers.DiffusionPipeline.from_pretrained(base)
        if family == "wan":
            tensors = files.renamed(files.reseeded(tuned.transformer).state_dict(), files.WAN)
        else:
            for model in tuned.components.values():
                if isinstance(model, torch.nn.Module):
                    files.reseeded(model)
            tensors = files.whole_file(tuned)
        file = files.save(tensors, folder / "tuned.safetensors", torch.float16)
        return SimpleNamespace(base=base, file=file, tensors=tensors, tuned=tuned)

    return save


@pytest.fixture
def narrow_flux(monkeypatch):
    """A stand-in for Flux's converter, which splits rows at the real model's width of 3072."""
    convert = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    constants = tuple(32 if each == 3072 else each for each in convert.__code__.co_consts)
    monkeypatch.setattr(convert, "__code__", convert.__code__.replace(co_consts=constants))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def from_single_file(model, file=None):
    stock = type(model.tuned).from_single_file(
        str(file or model.file), config=str(model.base), dtype=torch.float32
    )
    for component in stock.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()  # diffusers leaves a file's T5 with its dropout on.
    return stock


def checkpoint_of(file, base=None, weights=True, **settings):
    return Checkpoint(str(file), Settings(base_model=base and str(base), **settings), weights)


@pytest.mark.usefixtures("narrow_flux")
@pytest.mark.parametrize("family", BUILDERS)
def test_a_file_equals_from_single_file(saved, family):
    model = saved(family)
    options = {"num_frames": 5, "width": 32, "height": 32} if family == "wan" else {}
    if family == "wan":  # The file has only the transformer, so the rest is the base's.
        transformer = type(model.tuned.transformer).from_single_file(
            str(model.file), config=str(model.base), subfolder="transformer", dtype=torch.float32
        )
        stock = type(model.tuned).from_pretrained(model.base, transformer=transformer)
    else:
        stock = from_single_file(model)
    with Omni(str(model.file), base_model=str(model.base), offload="layer") as omni:
        assert_same_picture(omni_pixels(omni, **options), stock_pixels(stock, **options))


def test_a_hub_file_is_planned_by_its_header_and_runs_on_its_default_base(
    saved, hub, tmp_path, capsys
):
    model = saved("sd15")
    (tmp_path / "repository/v 2").mkdir(parents=True)
    shutil.copy(model.file, tmp_path / "repository/v 2")
    hub.publish("maker/tuned", tmp_path / "repository")
    with pytest.raises(InputError, match=f"tokenizers of {SD15}.*--base-model"):
        checkpoint_of(model.file)
    hub.publish(SD15, model.base)
    with pytest.raises(InputError, match=r"Name one, as in maker/tuned/v 2/tuned\.safetensors"):
        checkpoint_of("maker/tuned")

    url = "https://huggingface.co/maker/tuned/resolve/main/v%202/tuned.safetensors?download=true"
    assert main(["plan", url, "--json"]) == 0
    (stage,) = json.loads(capsys.readouterr().out)["stages"]
    assert stage["component_sources"] == dict.fromkeys(["text_encoder", "unet", "vae"], url)
    assert not hub.asked_for("*.safetensors")

    name, output = "maker/tuned/v 2/tuned.safetensors", tmp_path / "cat.png"
    flags = ["--prompt", files.PROMPT, "--seed", 0, "--steps", 2, "--size", "64x64"]
    assert generate(name, *flags, "--dtype", "float32", "-o", output) == 0
    assert_same_picture(Image.open(output), stock_pixels(from_single_file(model)))
    assert hub.asked_for("*.safetensors") == {"v 2/tuned.safetensors"}
    hub.outage = "drop"
    assert checkpoint_of(name).models["unet"].files


def test_weights_stay_mapped_until_they_are_placed(saved):
    model = saved("sdxl")
    pipeline = checkpoint_of(model.file, model.base).load(defer_casts=True)
    for component in (pipeline.unet, pipeline.vae, pipeline.text_encoder, pipeline.text_encoder_2):
        parameters = dict(component.named_parameters())
        copied = [name for name in parameters if not is_mapped(weight_of(parameters[name]).base)]
        assert copied in ([], ["text_projection.weight"])
        assert {parameter.dtype for parameter in parameters.values()} == {torch.float32}


@pytest.mark.usefixtures("narrow_flux")
def test_gguf_and_fp8_files_stay_quantized(saved, hub, tmp_path):
    model = saved("flux")
    stock = type(model.tuned).from_pretrained(model.base)
    original = round_like_gguf(stock.transformer, "Q8_0")
    tensors = files.flux_transformer(SimpleNamespace(state_dict=lambda: original))
    (tmp_path / "repository").mkdir()
    write_gguf(tmp_path / "repository/flux-Q8_0.gguf", tensors)
    write_language_model(tmp_path / "repository/llama-Q4_0.gguf", type_name="Q4_0")
    hub.publish("maker/gguf", tmp_path / "repository")
    assert (kinds_of("maker/gguf:Q8_0"), kinds_of("maker/gguf:Q4_0")) == (("diffusion",), ("text",))
    planned = checkpoint_of("maker/gguf:Q8_0", model.base, weights=False).skeletons["transformer"]
    assert not hub.asked_for("*.gguf")
    loaded = checkpoint_of("maker/gguf:Q8_0", model.base).load()
    assert formats_in(loaded.transformer) == formats_in(planned) != {}
    assert_same_picture(stock_pixels(loaded), stock_pixels(stock))

    fp8 = files.save(model.tensors, tmp_path / "fp8.safetensors", torch.float8_e4m3fn)
    stock = from_single_file(model, fp8)
    loaded = checkpoint_of(fp8, model.base).load()
    assert formats_in(loaded.transformer)
    assert formats_in(loaded.text_encoder_2)
    assert_same_picture(stock_pixels(loaded), stock_pixels(stock))


def test_a_pickle_needs_permission_and_runs_no_code(saved, tmp_path, monkeypatch):
    model = saved("sd15")
    trainer = ModuleType("trainer")
    trainer.Callback = type("Callback", (), {"__module__": "trainer"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "trainer", trainer)
        content = {"state_dict": model.tensors, "callbacks": {trainer.Callback: trainer.Callback()}}
        torch.save(content, tmp_path / "tuned.ckpt")
    with pytest.raises(InputError, match=r"is a pickle.*--allow-pickle"):
        checkpoint_of(tmp_path / "tuned.ckpt", model.base)
    loaded = checkpoint_of(tmp_path / "tuned.ckpt", model.base, allow_pickle=True).load()
    torch.testing.assert_close(loaded.unet.state_dict(), model.tuned.unet.state_dict())


def test_what_a_file_predicts_reaches_the_scheduler(saved, tmp_path, caplog):
    model = saved("sd15")
    markers = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    markers["model_ema.diffusion_modelout2bias"] = torch.ones(4)
    marked = files.save(model.tensors | markers, tmp_path / "marked.safetensors")
    config = checkpoint_of(marked, model.base).load().scheduler.config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == ("v_prediction", True)
    assert "also has EMA weights, which are not used" in caplog.text

    plain = shutil.copy(model.file, tmp_path / "plain.safetensors")
    # As Notepad saves it.
    text = "model:\r\n  params:\r\n    parameterization: 'v'\r\n"
    (tmp_path / "plain.yaml").write_bytes(text.encode("utf-8-sig"))
    scheduler = checkpoint_of(plain, model.base).load().scheduler
    assert type(scheduler) is type(model.tuned.scheduler)
    assert scheduler.config.prediction_type == "v_prediction"


def test_the_base_is_told_by_the_header(saved, tmp_path):
    def base_of(tensors):
        file = files.save(tensors, tmp_path / "model.safetensors")
        return SingleFile(str(file), Settings(), download=False).base

    # diffusers itself takes each of these two for Stable Diffusion 1.5.
    xl_unet = files.ldm_unet(saved("sdxl").tuned.unet, prefix="")
    assert base_of(xl_unet) == "stabilityai/stable-diffusion-xl-base-1.0"
    with pytest.raises(InputError, match=r"cannot tell.*--base-model"):
        base_of({"blocks.0.weight": torch.zeros(2, 2)})
    assert base_of(saved("flux").tensors) == "black-forest-labs/FLUX.1-dev"


def test_a_part_that_the_file_lacks_is_named_and_can_be_given(saved, hub, tmp_path):
    model = saved("sd15")
    hub.publish(SD15, model.base)
    tensors = {name: each for name, each in model.tensors.items() if "first_stage" not in name}
    file = files.save(tensors, tmp_path / "no-vae.safetensors")
    with pytest.raises(InputError, match=f"no vae. Give --component vae=.*--base-model {SD15}"):
        checkpoint_of(file)
    vae = files.save(files.ldm_vae(model.tuned.vae, ""), tmp_path / "vae.safetensors")
    loaded = checkpoint_of(file, components={"vae": str(vae)}).load()
    torch.testing.assert_close(loaded.vae.state_dict(), model.tuned.vae.state_dict())
    assert not hub.asked_for("*.safetensors")
    assert checkpoint_of(file, SD15).origins["vae"] == SD15
    assert hub.asked_for("*.safetensors") == {"vae/diffusion_pytorch_model.safetensors"}


def test_a_file_that_does_not_fit_its_base_is_refused_before_it_downloads(saved, hub, tmp_path):
    model = saved("sd15")
    (tmp_path / "files").mkdir()
    tensors = dict(model.tensors)
    del tensors[f"{files.DENOISER}out.2.bias"]
    files.save(tensors, tmp_path / "files/cut.safetensors")
    extra = {f"{files.DENOISER}extra.weight": torch.ones(2, 2, 3, 3)}
    with pytest.raises(InputError, match="no place for 1 of its convolutions"):
        checkpoint_of(files.save(model.tensors | extra, tmp_path / "more.sft"), model.base)
    shutil.copy(saved("sdxl").file, tmp_path / "files/xl.safetensors")
    hub.publish("maker/files", tmp_path / "files")
    with pytest.raises(InputError, match=r"not fit the unet.*lacks 1 .* conv_out\.bias"):
        checkpoint_of("maker/files/cut.safetensors", model.base)
    with pytest.raises(InputError, match=r"not fit.*It looks like stabilityai/stable-diffusion-xl"):
        checkpoint_of("maker/files/xl.safetensors", model.base)
    assert not hub.asked_for("*.safetensors")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lora_unet_a.lora_down.weight": (2, 4)}, "is a LoRA.*--lora FILE"),
        ({"emb_params": (2, 8)}, "embedding.*--textual-inversion FILE"),
        ({"clip_l": (2, 8), "clip_g": (2, 8)}, "embedding.*--textual-inversion FILE"),
        ({"decoder.conv_in.weight": (2, 2, 3, 3)}, "is a VAE.*--component vae=FILE"),
        ({"control_model.time_embed.0.weight": (2, 2)}, "--component controlnet=FILE"),
        ({"shared.weight": (2, 2)}, "--component text_encoder=FILE"),
        ({"ip_adapter.1.to_k_ip.weight": (2, 2)}, "--ip-adapter FILE"),
    ],
)
def test_a_file_that_is_no_model_says_how_to_use_it(tmp_path, shapes, message):
    tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
    with pytest.raises(InputError, match=message):
        checkpoint_of(files.save(tensors, tmp_path / "file.safetensors"))


def test_a_file_is_one_of_two_experts_only_when_the_other_is_given(saved, tmp_path):
    model = saved("wan")
    stock = type(model.tuned).from_pretrained(model.base)
    experts = stock.components | {"transformer_2": stock.transformer}
    type(stock)(**experts, boundary_ratio=0.5).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has two denoisers"):
        checkpoint_of(model.file, tmp_path)
    for other, ours in (("transformer", "transformer_2"), ("transformer_2", "transformer")):
        checkpoint = checkpoint_of(model.file, tmp_path, components={other: str(tmp_path)})
        assert checkpoint.models[ours].files == [model.file]
        assert checkpoint.origins[other] == str(tmp_path)


def test_a_guessed_base_and_unused_weights_are_reported(saved, hub, narrow_flux, tmp_path, caplog):
    model = saved("flux")
    hub.publish("black-forest-labs/FLUX.1-dev", model.base)
    stray = {"vocoder.conv.weight": torch.ones(2, 2)}
    with Omni(files.save(model.tensors | stray, tmp_path / "kontext.safetensors")) as omni:
        (result,) = omni.generate(files.PROMPT, **files.STILL)
    assert [notice.code for notice in result.notices] == ["assumed_base"]
    assert "are not used with black-forest-labs/FLUX.1-dev: vocoder.conv\n" in caplog.text


def test_a_vae_file_of_the_look_alike_family_is_refused(saved, tmp_path):
    model = saved("sd15")
    tensors = files.ldm_vae(model.tuned.vae, "")

    def with_vae(known):
        tensors["post_quant_conv.weight"] = torch.tensor(known.weight).view(4, 4, 1, 1) + 0.02
        tensors["post_quant_conv.bias"] = torch.tensor(known.bias)
        vae = files.save(tensors, tmp_path / "vae.safetensors", torch.float16)
        return checkpoint_of(model.base, components={"vae": str(vae)})

    with_vae(KNOWN_VAES[0])
    with pytest.raises(InputError, match="it is the VAE of SDXL"):
        with_vae(KNOWN_VAES[1])


def test_a_controlnet_of_differences_is_refused(saved, tmp_path):
    model = saved("sd15")
    tensors = files.ldm_unet(
        diffusers.ControlNetModel.from_unet(model.tuned.unet), "control_model."
    )
    file = files.save(tensors | {"difference": torch.ones(1)}, tmp_path / "diff.safetensors")
    with pytest.raises(InputError, match="differences from a UNet"):
        checkpoint_of(model.base, components={"controlnet": str(file)})


def test_a_wrong_name_or_a_failed_download_is_explained(saved, tmp_path):
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(InputError, match="truncated or damaged"):
        checkpoint_of(tmp_path / "page.safetensors")
    for name in (tmp_path / "absent.safetensors", "absent.ckpt", "https://a.invalid/b.safetensors"):
        with pytest.raises(InputError, match="There is no file"):
            checkpoint_of(name)
    base = saved("sd15").base
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    for name, message in (("page.gguf", "GGUF|damaged"), ("absent.gguf", "There is no file")):
        with pytest.raises(InputError, match=message):
            Omni(tmp_path / name, base_model=str(base))
    with pytest.raises(InputError, match="folder or id, and not a file"):
        checkpoint_of(saved("sd15").file, saved("sd15").file)
    with pytest.raises(InputError, match="`base_model` is for a model that is a single file"):
        checkpoint_of(base, base)
