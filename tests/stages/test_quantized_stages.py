"""Stages quantize as they load, from the mapped checkpoint, and plans count what is left."""

import json

import pytest
import torch

from omni_core import Omni, explain, optimize
from omni_core.api import InputError
from omni_core.cli import main
from omni_core.integrations.routing import components
from omni_core.weights.memory.pages import is_mapped
from omni_core.weights.offload.structure import parameter_bytes
from omni_core.weights.quantized import conversion
from support import error, speech, text
from support.loaded import STILL, ask, load
from support.quantized import dequantize_into, formats, quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = STILL | {"max_sequence_length": 8}


@pytest.fixture
def sources(monkeypatch):
    """Whether each matrix that was quantized came straight from its file."""
    mapped = []
    quantize = conversion.quantize

    def recording(matrix, *arguments, **options):
        if not matrix.is_meta:
            mapped.append(is_mapped(matrix))
        return quantize(matrix, *arguments, **options)

    monkeypatch.setattr(conversion, "quantize", recording)
    return mapped


@pytest.mark.parametrize("offload", [None, "layer"])
def test_a_pipeline_is_never_cast_before_it_is_quantized(checkpoint, sources, offload):
    folder = checkpoint("flux", torch.bfloat16)
    model = load(folder, platform="reference", quantization="int4", offload=offload)
    assert set(sources) == {True}
    stored = [layer.quantized_blocks for layer in quantized_layers(model.pipeline).values()]
    assert set(map(is_mapped, stored)) == {offload == "layer"}
    oracle = load(folder, platform="reference")
    dequantize_into(oracle.pipeline, model.pipeline)
    assert error(*(torch.from_numpy(ask(each, SMALL)) for each in (model, oracle))) < 1e-5


def test_the_plan_counts_quantized_bytes(checkpoint, capsys):
    folder = checkpoint("flux", torch.bfloat16)

    def plan(*flags):
        assert main(["plan", str(folder), "--json", "--size", "32x32", *flags]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]

    setting = '{"transformer": "int8", "text_encoder_2": {"method": "int4"}}'
    plain, quantized = plan(), plan("--diffusion-quantization-config", setting)
    assert quantized["quantization"] == {"transformer": "int8", "text_encoder_2": "int4"}
    loaded = components(load(folder, platform="reference", quantization=setting).pipeline)
    assert quantized["weight_bytes"] == sum(map(parameter_bytes, loaded.values()))
    assert quantized["weight_bytes"] < plain["weight_bytes"]

    with_the_margin = int(1.06 * quantized["expected_peak_bytes"])
    limit = "--max-memory", str(with_the_margin), "--vae-tiling", "off"
    assert plan("--diffusion-quantization-config", setting, *limit)["offload"] == "none"


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_language_model_answers_as_its_quantized_layers_do(name, tmp_path, sources):
    folder = text.save_model(tmp_path, name, torch.float16, intermediate_size=96)
    setting = {"method": "int8", "ignored_layers": ["layers.0.self_attn.k_proj"]}
    with Omni(folder, quantization=setting, platform="reference") as omni:
        (result,) = omni.generate("Hello there", max_tokens=4, temperature=0, ignore_eos=True)
        model = omni._stage.components["model"]
        layers = quantized_layers(model)
        assert "13 layers in int8" in explain(omni)
    assert sources == [True] * 13
    stock = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for path, layer in layers.items():
        stock.get_submodule(path).weight.data = layer.quantized.dequantize()
    prompt = text.tokenizer()("Hello there", return_tensors="pt").input_ids
    tokens = stock.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    assert result.text == text.tokenizer().decode(tokens[0, prompt.shape[1] :])


def test_whisper_hears_in_int8():
    sentence = "The weather is lovely today."
    with Omni(speech.WHISPER, quantization={"model.encoder": "int8"}) as omni:
        assert formats(omni._stage.components["model"]) == {"model": {"int8"}}
        (result,) = omni.generate(input=speech.spoken(sentence))
        assert "24 layers in int8" in explain(omni)
    assert speech.words(result.text) == speech.words(sentence)


def test_a_running_omni_is_not_quantized_afterwards(checkpoint):
    with Omni(checkpoint("ddpm")) as omni, pytest.raises(InputError, match="to Omni itself"):
        optimize(omni, quantization="int8")
