"""Checkpoints that are damaged, unsafe or saved another way."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core import Omni
from omni_core.api import InputError

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("ddpm"), tmp_path / "my model [v2]")


def picture(model, **settings):
    with Omni(model, **settings) as omni:
        return omni.generate(seed=0, num_inference_steps=2)[0].images


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_file_is_named(folder, kept):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{WEIGHTS} is truncated"):
        Omni(folder)


@pytest.mark.parametrize("weights", [WEIGHTS, "text_encoder/model.safetensors"])
def test_missing_tensors_are_not_made_up(checkpoint, tmp_path, weights):
    folder = shutil.copytree(checkpoint("stable_diffusion"), tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / weights).items()}
    tensors.popitem()
    save_file(tensors, folder / weights, {"format": "pt"})
    with pytest.raises(InputError, match="lack 1 of"):
        Omni(folder)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("model_index.json", None, "has no model_index.json"),
        ("model_index.json", '{"_class', "is damaged"),
        ("model_index.json", '{"_class_name": "NextPipeline"}', "Could not load.*NextPipeline"),
        ("unet/config.json", "{", "Could not load.*config.json"),
        (WEIGHTS, None, "Could not load.*no file named"),
    ],
)
def test_other_damage(folder, file, text, message):
    (folder / file).unlink() if text is None else (folder / file).write_text(text)
    with pytest.raises(InputError, match=message):
        Omni(folder)


def test_a_missing_component_is_named(folder):
    shutil.rmtree(folder / "unet")
    with pytest.raises(InputError, match="lacks its folder 'unet'"):
        Omni(folder)


def test_a_variant_alone_and_finder_litter_load_like_a_clean_folder(folder):
    expected = picture(folder)
    (folder / WEIGHTS).rename(folder / WEIGHTS.replace(".safe", ".fp16.safe"))
    (folder / "unet/._diffusion_pytorch_model.safetensors").write_bytes(b"\0\5\26\7")
    (folder / "unet/backup.safetensors").write_bytes(b"unrelated")
    assert picture(folder) == expected


def test_a_pickle_needs_its_flag(folder):
    expected = picture(folder)
    torch.save(load_file(folder / WEIGHTS), (folder / WEIGHTS).with_suffix(".bin"))
    (folder / WEIGHTS).unlink()
    with pytest.raises(InputError, match="--allow-pickle"):
        Omni(folder)
    assert picture(folder, allow_pickle=True) == expected


def test_the_models_own_code_needs_its_flag(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "m")
    )
    expected, ran = picture(folder), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from diffusers import DDPMPipeline\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(DDPMPipeline): pass\n"
    )
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": ["own", "Own"]}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        Omni(folder)
    assert not ran.exists()
    assert picture(folder, trust_remote_code=True) == expected
    assert ran.exists()
