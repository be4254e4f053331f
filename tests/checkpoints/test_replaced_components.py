"""`components` that replace a pipeline's own models."""

import json
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers

from omni_core import Omni
from omni_core.api import InputError
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.quantization import parse_quantization
from omni_core.config.settings import Settings
from omni_core.families.minimax_h3 import seeded as minimax_h3
from omni_core.families.stable_diffusion import seeded as stable_diffusion
from omni_core.families.wan import seeded as wan
from omni_core.testing import seeded
from support import single_files as files
from support.hub import mock_hub
from support.quantized_files import (
    assert_same_values,
    formats_in,
    llama_cpp_tensors,
    round_like_gguf,
    write_gguf,
)
from support.single_files import assert_same_picture, omni_pixels, stock_pixels


@pytest.fixture(scope="module")
def xl(tmp_path_factory):
    """An SDXL folder, and another whose models all have other weights."""
    folder = tmp_path_factory.mktemp("xl")
    base = stable_diffusion.save_checkpoint(folder / "base")
    other = diffusers.DiffusionPipeline.from_pretrained(base)
    for model in (other.unet, other.vae, other.text_encoder, other.text_encoder_2):
        files.reseeded(model)
    other.save_pretrained(folder / "other")
    return SimpleNamespace(base=base, other=other, other_folder=folder / "other")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def checkpoint_of(model, **components):
    sources = {name: str(source) for name, source in components.items()}
    return Checkpoint(str(model), Settings(components=sources))


def test_each_kind_of_source_replaces_its_model_and_nothing_else_downloads(xl, hub, tmp_path):
    hub.publish("maker/base", xl.base)
    hub.publish("maker/other", xl.other_folder)
    whole = files.save(files.whole_file(xl.other), tmp_path / "whole.safetensors")
    components = {
        "vae": "maker/other",
        "text_encoder": "maker/other/text_encoder",
        "text_encoder_2": str(whole),
        "unet": str(xl.other_folder / "unet"),
    }
    deploy = {"stages": [{"stage_id": 0, "model": "maker/base", "components": components}]}
    (tmp_path / "deploy.yaml").write_text(json.dumps(deploy))
    with Omni(str(tmp_path / "deploy.yaml")) as omni:
        assert_same_picture(omni_pixels(omni), stock_pixels(xl.other))
    downloaded = {path for path in hub.requests if path.endswith(".safetensors")}
    assert len(downloaded) == 2
    assert all("maker/other" in path for path in downloaded)


def test_a_vae_file_in_either_layout(xl, tmp_path):
    early = {r"to_q\.": "query.", r"to_k\.": "key.", r"to_v\.": "value.", "to_out.0": "proj_attn"}
    trainers = {"loss.logvar": torch.zeros(()), "model_ema.decay": torch.ones(())}
    for tensors in (
        files.ldm_vae(xl.other.vae, "") | trainers,
        files.renamed(xl.other.vae.state_dict(), early),
    ):
        file = files.save(tensors, tmp_path / f"{len(tensors)}.safetensors")
        loaded = checkpoint_of(xl.base, vae=file).load()
        torch.testing.assert_close(loaded.vae.state_dict(), xl.other.vae.state_dict())


def test_a_tiny_vae_and_a_whole_clip_stand_in(xl, tmp_path):
    torch.manual_seed(0)
    widths = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (8,) * 4)
    vae = diffusers.AutoencoderTiny(**widths).eval()
    vae.save_pretrained(tmp_path / "tiny")
    config = transformers.CLIPConfig(
        text_config=xl.other.text_encoder.config.to_dict(),
        vision_config=seeded.ENCODER | {"image_size": 8, "patch_size": 4},
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    encoder = transformers.CLIPTextModel.from_pretrained(tmp_path / "clip")
    stock = diffusers.DiffusionPipeline.from_pretrained(xl.base, vae=vae, text_encoder=encoder)
    components = {"vae": tmp_path / "tiny", "text_encoder": tmp_path / "clip"}
    with Omni(str(xl.base), components=components) as omni:
        assert_same_picture(omni_pixels(omni), stock_pixels(stock))


def test_gguf_files_are_components_that_stay_quantized(tmp_path):
    folder = seeded.save_pipeline(wan.two_transformers, tmp_path / "wan")
    stock = diffusers.DiffusionPipeline.from_pretrained(folder)
    tensors = files.renamed(round_like_gguf(files.reseeded(stock.transformer_2), "Q8_0"), files.WAN)
    second = write_gguf(tmp_path / "low-noise.gguf", tensors, architecture="wan")
    state = round_like_gguf(stock.text_encoder, "Q8_0")
    del state["encoder.embed_tokens.weight"]
    tensors = llama_cpp_tensors(state, "t5encoder")
    encoder = write_gguf(tmp_path / "umt5.gguf", tensors, architecture="t5encoder")
    loaded = checkpoint_of(folder, transformer_2=second, text_encoder=encoder).load()
    assert formats_in(loaded.transformer_2)
    assert formats_in(loaded.text_encoder)
    for name in ("transformer", "transformer_2", "text_encoder"):
        assert_same_values(getattr(loaded, name), getattr(stock, name).state_dict())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("vae", {"latent_channels": 16}, "latent_channels is 16, and must be 4"),
        ("vae", {"scaling_factor": 0.13025}, "scaling_factor is 0.13025, and must be 0.18215"),
        (
            "vae",
            {
                "block_out_channels": [8, 8],
                "down_block_types": ["DownEncoderBlock2D"] * 2,
                "up_block_types": ["UpDecoderBlock2D"] * 2,
            },
            "scale in space is 2, and must be 8",
        ),
        ("vae", {"_class_name": "AutoencoderDC"}, "class is AutoencoderDC, and must be Auto"),
        ("unet", {"cross_attention_dim": 768}, "cross_attention_dim is 768, and must be 64"),
        ("unet", {"in_channels": 9}, "in_channels is 9, and must be 4"),
        ("text_encoder", {"hidden_size": 64}, "hidden_size is 64, and must be 32"),
        ("text_encoder", {"model_type": "t5"}, "model_type is t5, and must be clip_text_model"),
        ("text_encoder", {"vocab_size": 100}, "vocab_size is 100"),
        ("text_encoder_2", {"projection_dim": 8}, "projection_dim is 8, and must be 32"),
    ],
)
def test_a_misfit_is_refused_before_any_weights_download(xl, hub, tmp_path, name, changes, message):
    part = shutil.copytree(xl.other_folder / name, tmp_path / "part")
    config = json.loads((part / "config.json").read_text())
    (part / "config.json").write_text(json.dumps(config | changes))
    hub.publish("maker/part", part)
    with pytest.raises(InputError, match=f"maker/part does not fit as the {name} of .*{message}"):
        checkpoint_of(xl.base, **{name: "maker/part"})
    assert not hub.asked_for("*.safetensors")


def test_a_wrong_name_or_file_is_refused(xl, tmp_path):
    vae = files.save(files.ldm_vae(seeded.image_vae(2), ""), tmp_path / "vae.safetensors")
    for components, message in (
        ({"vea": vae}, "Unknown model for `components`: 'vea'"),
        ({"unet": vae}, "is a VAE, and not a denoiser. Give it with a model, as --component vae="),
        ({"vae": vae}, "does not fit as the vae.*has the shape"),
        ({"vae": tmp_path}, r"only single files. Name one, as in .*vae\.safetensors"),
        ({"vae": tmp_path / "absent"}, "neither a folder nor a Hugging Face id"),
    ):
        with pytest.raises(InputError, match=message):
            checkpoint_of(xl.base, **components)
    with pytest.raises(InputError, match="2 sources for the vae"):
        Checkpoint(str(xl.base), Settings(components={"vae": (str(vae), str(vae))}))
    quantization = parse_quantization({"quantization": {"file": str(vae)}})
    with pytest.raises(InputError, match="Both `components` and `quantization`"):
        Checkpoint(str(xl.base), Settings(components={"unet": str(vae)}, quantization=quantization))


def test_a_family_with_a_loader_of_its_own_refuses_them(xl, tmp_path):
    with pytest.raises(InputError, match="MiniMax-H3 takes neither `components`"):
        Omni(str(minimax_h3.save(tmp_path)), components={"vae": xl.base})
