"""Checkpoints that are damaged, unsafe or saved another way."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from omni_core import Omni
from omni_core.api import InputError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.text import open_text_model
from omni_core.config.settings import Settings
from support.text import SMOL
from support.tiny import edit_json, edit_tensors, linked, save_text_model

WHISPER = "openai/whisper-tiny"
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
        ("unet/config.json", "{", r"config\.json is damaged"),
        (WEIGHTS, None, r"diffusion_pytorch_model\.safetensors is missing"),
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


def real(model, folder):
    return linked(
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]), folder
    )


@pytest.mark.parametrize("model", [SMOL, WHISPER])
def test_a_real_model_with_no_vocabulary_is_refused(model, tmp_path):
    folder = real(model, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "merges.txt").unlink()
    with pytest.raises(InputError, match=r"vocabulary, tokenizer\.json \(or merges\.txt\)"):
        Omni(folder)
    (folder / "vocab.json").unlink()
    with pytest.raises(InputError, match=r"\(or vocab\.json and merges\.txt\)"):
        Omni(folder)


@pytest.mark.parametrize("pipeline", ["WanPipeline", "PixArtAlphaPipeline"])
def test_a_pipeline_with_no_vocabulary_is_refused(checkpoint, tmp_path, pipeline):
    folder = shutil.copytree(checkpoint("wan"), tmp_path / "model")
    tokenizer = ["transformers", "T5Tokenizer"]
    edit_json(folder / "model_index.json", _class_name=pipeline, tokenizer=tokenizer)
    edit_json(folder / "tokenizer/tokenizer_config.json", tokenizer_class="T5Tokenizer")
    (folder / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"model/tokenizer lacks.*tokenizer\.json \(or spiece"):
        Omni(folder)


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    check_vocabulary(Repository.local(tmp_path), "")


@pytest.mark.parametrize(
    ("name", "config", "changes", "surplus"),
    [
        ("wan", "transformer", {"num_layers": 1}, r"blocks\.1\b"),
        ("stable_diffusion", "text_encoder", {"num_hidden_layers": 0}, r"encoder\.layers\.0\b"),
        ("llama", ".", {"num_hidden_layers": 1}, r"model\.layers\.1 to model\.layers\.2\."),
        ("gpt2", ".", {"n_layer": 2}, r"transformer\.h\.2\."),
        (WHISPER, ".", {"decoder_layers": 3}, r"model\.decoder\.layers\.3\."),
    ],
)
def test_weights_for_more_layers_than_the_config_has_are_refused(
    checkpoint, tmp_path, name, config, changes, surplus
):
    folder = tmp_path / "model"
    if name == WHISPER:
        real(name, folder)
    elif config == ".":
        save_text_model(folder, name)
    else:
        shutil.copytree(checkpoint(name), folder)
    edit_json(folder / config / "config.json", **changes)
    with pytest.raises(InputError, match=f"layers that its config.json leaves out: .*{surplus}"):
        Omni(folder)


def test_surplus_layers_are_refused_without_loading_for_any_engine_and_for_a_plan(
    checkpoint, tmp_path
):
    text = save_text_model(tmp_path / "text")
    edit_json(text / "config.json", num_hidden_layers=2)
    with pytest.raises(InputError, match=r"model\.layers\.2"):
        open_text_model(str(text), Settings(), weights=False)
    wan = shutil.copytree(checkpoint("wan"), tmp_path / "wan")
    edit_json(wan / "transformer/config.json", num_layers=1)
    with pytest.raises(InputError, match=r"blocks\.1"):
        assert Checkpoint(str(wan), Settings(), weights=False).skeletons


def test_ordinary_extras_still_load(checkpoint, tmp_path):
    def prompted(model):
        with Omni(model) as omni:
            return omni.generate("a cat", seed=0, num_inference_steps=1)[0].images

    def with_extras(*names):
        return lambda tensors: tensors | {name: torch.ones(2) for name in names}

    folder = shutil.copytree(checkpoint("stable_diffusion"), tmp_path / "model")
    expected = prompted(folder)
    edit_tensors(folder / WEIGHTS, with_extras("model_ema.down_blocks.9.weight", "model_ema.decay"))
    others = ("text_model.embeddings.position_ids", "vision_model.encoder.layers.23.mlp.fc1.bias")
    edit_tensors(folder / "text_encoder/model.safetensors", with_extras(*others, "logit_scale"))
    assert prompted(folder) == expected


def test_only_the_prediction_layers_that_the_config_declares_are_extras(tmp_path):
    folder = save_text_model(tmp_path / "model")
    edit_tensors(folder / "model.safetensors", lambda all: all | {"v_head.0.bias": torch.ones(1)})
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    with Omni(folder) as omni:
        assert omni.generate("abc", max_tokens=2, ignore_eos=True)[0].finish_reason == "length"
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"leaves out: model\.layers\.2\."):
        Omni(folder)


def test_a_damaged_generation_config_is_not_an_absent_one(tmp_path):
    (save_text_model(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [')
    with pytest.raises(InputError, match=r"generation_config\.json"):
        Omni(tmp_path)
