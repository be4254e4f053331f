"""`optimize(quantization=...)` changes the right layers, and works with every other feature."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn

from omni_core import explain, optimize
from omni_core.api import InputError, QuantizedWeight
from omni_core.weights.memory.pages import is_mapped
from omni_core.weights.offload.structure import parameter_bytes
from support import error, models, pipelines
from support.device import device
from support.loras import save_lora
from support.planted import planted
from support.quantized import dequantize_into, formats, quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(0)
    pipeline = pipelines.flux_pipeline()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def loras(stock, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("loras") / "lora.safetensors" for _ in range(2)]
    for seed, path in enumerate(paths):
        save_lora(path, {"transformer": stock.transformer}, seed)
    return paths


@pytest.fixture
def pipeline(stock):
    return copy.deepcopy(stock)


def draw(pipeline, output_type="latent", steps=2):
    options = {"width": 32, "height": 32, "max_sequence_length": 8, "output_type": output_type}
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=steps, generator=generator, **options).images


def exact(pipeline, **settings):
    """The reference rounds no activation, so it must agree with dequantized weights."""
    return optimize(pipeline, platform="reference", **settings)


@pytest.mark.parametrize(("method", "share"), [("int8", 0.33), ("fp8", 0.33), ("int4", 0.2)])
def test_a_name_quantizes_the_denoisers_blocks_and_frees_them(stock, pipeline, method, share):
    original = weakref.ref(pipeline.transformer.transformer_blocks[0].attn.to_q.weight)
    exact(pipeline)
    exact(pipeline, quantization=method)
    assert original() is None
    layers = quantized_layers(pipeline)
    in_blocks = [
        f"transformer.{path}"
        for path, layer in stock.transformer.named_modules()
        if isinstance(layer, nn.Linear) and "transformer_blocks" in path
    ]
    assert list(layers) == in_blocks
    blocks = [model.transformer.transformer_blocks for model in (pipeline, stock)]
    assert parameter_bytes(blocks[0]) < share * parameter_bytes(blocks[1])
    assert f"  {len(layers)} layers in " in explain(pipeline)

    expected = draw(dequantize_into(copy.deepcopy(stock), pipeline))
    assert error(draw(pipeline), expected) < 1e-5 < error(draw(stock), expected)
    assert error(draw(optimize(copy.deepcopy(stock), quantization=method)), expected) < 0.02


def test_the_longest_prefix_wins_and_default_leaves_the_vae(pipeline):
    setting = {
        "default": "fp8",
        "text_encoder_2": None,
        "transformer": {"method": "int8", "ignored_layers": ["to_out", "ff.net.2"]},
        "transformer.single_transformer_blocks.*.attn": "int4",
    }
    optimize(pipeline, quantization=setting)
    assert formats(pipeline) == {"text_encoder": {"fp8"}, "transformer": {"int8", "q4_0"}}
    layers = quantized_layers(pipeline)
    assert layers["transformer.single_transformer_blocks.1.attn.to_q"].format_name == "q4_0"
    assert not any(".to_out." in path or ".ff.net.2" in path for path in layers)
    assert "transformer.transformer_blocks.0.ff_context.net.2" in layers


def test_what_accuracy_needs_is_spared(stock):
    encoder = optimize(copy.deepcopy(stock.text_encoder_2), quantization="int8")
    names = {path.rpartition(".")[2] for path in quantized_layers(encoder)}
    assert "q" in names
    assert "wo" not in names  # T5 keeps it in float32.

    sizes = {"hidden_size": 32, "intermediate_size": 32, "shared_expert_intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2MoeConfig(
        vocab_size=64, num_experts=4, moe_intermediate_size=8, **sizes
    )
    model = optimize(transformers.Qwen2MoeForCausalLM(config), quantization="int8")
    names = {path.rpartition(".")[2] for path in quantized_layers(model)}
    assert names == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}

    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)), nn.Linear(4, 4))
    layers[1].weight = layers[0].weight
    layers.append(nn.TransformerEncoderLayer(64, 2, 64))
    assert list(quantized_layers(optimize(layers, quantization="int8"))) == ["2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "int3"}, "method 'int3'"),
        ({"quantization": {"transformer": "int8", "text_encodr": None}}, "mean 'text_encoder'"),
        ({"quantization": {"method": "int8", "ignored_layers": ["to_z"]}}, "`: 'to_z'"),
        ({"quantization": {"default": "int8", "transformer.proj_out": "int8"}}, "no layer to"),
        ({"quantization": "int8", "lora": "missing.safetensors"}, "Cannot open the LoRA"),
        ({"quantization": "int8", "offload": "sideways"}, "sideways"),
    ],
)
def test_a_refusal_changes_nothing(pipeline, settings, message):
    with pytest.raises(InputError, match=message):
        optimize(pipeline, **settings)
    assert not quantized_layers(pipeline)


def test_a_hook_that_would_be_lost_is_refused(pipeline):
    pipeline.transformer.transformer_blocks[1].attn.to_k.register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match=r"1\.attn\.to_k has a hook"):
        optimize(pipeline, quantization="int8")
    assert not quantized_layers(pipeline)


def test_a_second_call_may_add_layers_and_cannot_change_any(pipeline):
    layers = quantized_layers(optimize(pipeline, quantization="int8"))
    assert quantized_layers(optimize(pipeline, quantization="int8")) == layers
    for other in ("fp8", False, {"method": "int8", "ignored_layers": ["to_q"]}):
        with pytest.raises(InputError, match="already quantized, as int8"):
            optimize(pipeline, quantization=other)
    optimize(pipeline, quantization={"text_encoder_2": "int4"})
    assert formats(pipeline) == {"transformer": {"int8"}, "text_encoder_2": {"q4_0"}}


def test_it_copies_and_pickles_with_its_lora_and_refuses_to_be_saved(pipeline, loras, tmp_path):
    pipeline.transformer.save_pretrained(tmp_path)
    saved = {file: file.read_bytes() for file in tmp_path.glob("*.safetensors")}
    expected = draw(optimize(pipeline, quantization="int8", lora=loras[0]))
    with pytest.raises(InputError, match="cannot be saved"):
        pipeline.transformer.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.glob("*.safetensors")} == saved
    for clone in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        pipeline.transformer = clone(pipeline.transformer)
        assert torch.equal(draw(pipeline), expected)


def test_loras_stay_unmerged_and_switch(stock, pipeline, loras):
    exact(pipeline, lora=loras[0])  # This one is fused when the layers are replaced.
    exact(pipeline, quantization="int4")
    oracle = dequantize_into(copy.deepcopy(stock), pipeline)
    stored = {
        layer: layer.quantized_blocks.clone() for layer in quantized_layers(pipeline).values()
    }
    results = [draw(pipeline)]
    assert error(results[0], draw(exact(oracle, lora=loras[0]))) < 1e-5
    for lora in ([loras[1], {"path": loras[0], "scale": 0.5}], False):
        results.append(draw(exact(pipeline, lora=lora)))
        assert error(results[-1], draw(exact(oracle, lora=lora))) < 1e-5
        assert error(results[-1], results[-2]) > 1e-3
        assert all(torch.equal(layer.quantized_blocks, stored[layer]) for layer in stored)


@pytest.mark.parametrize("platform", ["reference", "device"])
@pytest.mark.parametrize("offload", ["module", "layer"])
def test_offload_gives_the_resident_result_in_either_order(stock, loras, offload, platform):
    setting = {"quantization": {"default": "int8"}, "lora": loras[0], "platform": platform}
    with device() as gpu:
        expected = draw(optimize(copy.deepcopy(stock), **setting))
        together = optimize(copy.deepcopy(stock), offload=offload, **setting)
        later = optimize(copy.deepcopy(stock), offload=offload, lora=loras[1], platform=platform)
        for pipeline in (together, optimize(later, **setting)):
            assert torch.equal(draw(pipeline), expected)
            assert f"transformer: {offload} offload" in explain(pipeline)
            values = pipeline.text_encoder.encoder.layers[0].mlp.fc1.quantized_values
            assert gpu.is_pinned(values) if platform == "device" else is_mapped(values)
        assert torch.equal(draw(optimize(later, offload=False)), expected)


def test_only_resident_layers_are_repacked(pipeline, monkeypatch):
    repacked = set()

    def repack(weight):
        copied = {name: tensor.clone() for name, tensor in weight.tensors.items()}
        repacked.add(copied["values"].data_ptr())
        return QuantizedWeight(weight.format, weight.shape, copied)

    offload = {"mode": "layer", "layer_options": {"dit": {"resident_layers": 1}}}
    with planted() as selector:
        monkeypatch.setattr(selector.platform, "repack", repack)
        optimize(pipeline, platform="planted", quantization="int8", offload=offload)
    for path, layer in quantized_layers(pipeline).items():
        is_resident = path.startswith("transformer.transformer_blocks.0.")
        assert (layer.quantized_values.data_ptr() in repacked) == is_resident


def test_a_step_cache_and_a_tiled_vae_agree_with_dequantized_weights(stock, pipeline):
    features = {
        "cache": {"backend": "first_block_cache", "threshold": 10.0},
        "vae_tiling": {"tile": 16, "overlap": 4},
    }
    exact(pipeline, **features)
    exact(pipeline, quantization="int8")
    oracle = dequantize_into(copy.deepcopy(stock), pipeline)
    plain = draw(oracle, "pt", steps=4)
    expected = draw(exact(oracle, **features), "pt", steps=4)
    assert error(draw(pipeline, "pt", steps=4), expected) < 1e-4 < error(plain, expected)


def test_a_unet_runs_in_bfloat16_too():
    pipeline = models.stable_diffusion_pipeline()
    inputs = torch.randn(1, 4, 8, 8), torch.tensor(5), torch.randn(1, 3, 32)
    expected = pipeline.unet(*inputs).sample
    optimize(pipeline, quantization="int8")
    assert formats(pipeline) == {"unet": {"int8"}}
    assert error(pipeline.unet(*inputs).sample, expected) < 0.03
    unet = pipeline.unet.to(torch.bfloat16)
    assert error(unet(inputs[0].bfloat16(), inputs[1], inputs[2].bfloat16()).sample, expected) < 0.1
