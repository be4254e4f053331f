"""FP8, NVFP4 and int8 files as their makers' own packages write them. ci/makers runs these."""

import json
from copy import deepcopy

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_core import Omni, load_quantized
from omni_core.api import InputError
from omni_core.checkpoints.quantized_component import QuantizedComponent
from support import error
from support.quantized_files import formats_in, seeded_language_model, values_of
from support.text import SMOL, tokenizer
from support.tiny import edit_json

pytestmark = pytest.mark.makers

IDS = torch.arange(3, 43)[None]
WIDE = {"hidden_size": 256, "intermediate_size": 384}


def matrices_of(model):
    values = values_of(model)
    return {name: values[f"{name}.weight"] for name in formats_in(model)}


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def modelopt_values(tensors, layer):
    """What ModelOpt's own tensors make of an exported layer."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"]
    if weight.dtype == torch.uint8:
        shape = torch.Size([len(weight), 2 * weight.shape[1]])
        whole = tensors[f"{layer}.weight_scale_2"]
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scale, double_scale=whole, block_sizes={-1: 16}
        )
    blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
    scale = scale[:, 0, :, 0] if blocks else scale.view(-1, 1)
    return FP8QTensor(weight.shape, torch.float32, weight).dequantize(
        scale=scale, block_sizes=blocks
    )


def export_with_modelopt(model, recipe, run, folder, **options):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mtq.quantize(model, getattr(mtq, recipe), run)
    export_hf_checkpoint(model, export_dir=folder, **options)
    return folder


@pytest.mark.parametrize(
    ("recipe", "format_name"),
    [
        ("FP8_DEFAULT_CFG", "fp8"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "grouped_fp8"),
        ("NVFP4_DEFAULT_CFG", "nvfp4"),
    ],
)
def test_modelopts_export_of_a_language_model(tmp_path, recipe, format_name):
    stock = seeded_language_model(**WIDE, architectures=["LlamaForCausalLM"])
    export_with_modelopt(deepcopy(stock), recipe, no_activations, tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model = load_quantized(tmp_path)
    assert list(formats_in(model).values()) == [format_name] * 14
    tensors = load_file(tmp_path / "model.safetensors")
    for layer, values in matrices_of(model).items():
        assert torch.equal(values, modelopt_values(tensors, layer))
        assert error(values, stock.get_submodule(layer).weight) < 0.11


def no_activations(model):
    model(IDS)


@pytest.mark.parametrize("is_swizzled", [False, True])
def test_modelopts_export_of_a_denoiser_is_refused_once_it_may_be_swizzled(tmp_path, is_swizzled):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "text_dim": 128, "ffn_dim": 128}
    stock = diffusers.WanTransformer3DModel(**sizes, num_layers=1).eval()
    inputs = torch.randn(1, 16, 1, 4, 4), torch.ones(1), torch.randn(1, 4, 128)
    folder = export_with_modelopt(
        deepcopy(stock),
        "NVFP4_DEFAULT_CFG",
        lambda model: model(*inputs),
        tmp_path / "transformer",
        enable_swizzle_layout=is_swizzled,
    )
    index = {"_class_name": "WanPipeline", "transformer": ["diffusers", type(stock).__name__]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    if is_swizzled:
        with pytest.raises(InputError, match="does not say how its NVFP4 weights are laid out"):
            load_quantized(tmp_path, "transformer")
        return
    matrices = matrices_of(load_quantized(tmp_path, "transformer"))
    assert len(matrices) >= 10
    tensors = load_file(folder / "diffusion_pytorch_model.safetensors")
    for layer, values in matrices.items():
        assert torch.equal(values, modelopt_values(tensors, layer))


def compress(model, scheme, folder):
    """Saves a model as llm-compressor does, with scales from each weight's range."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            down, across = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            blocks = layer.weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            whole = None
            if hasattr(layer, "weight_global_scale"):
                whole = generate_gparam(layer.weight.min(), layer.weight.max())
                layer.weight_global_scale.data.copy_(whole)
            arguments = layer.quantization_scheme.weights
            scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(saved(model, folder))
    return compressor


@pytest.mark.parametrize(
    ("scheme", "format_name"),
    [("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("FP8_BLOCK", "grouped_fp8"), ("NVFP4", "nvfp4")],
)
def test_compressed_tensors(tmp_path, scheme, format_name):
    theirs = seeded_language_model(**WIDE)
    compress(theirs, scheme, tmp_path).decompress_model(theirs)
    model = load_quantized(tmp_path)
    assert list(formats_in(model).values()) == [format_name] * 14
    for layer, values in matrices_of(model).items():
        expected = theirs.get_submodule(layer).weight
        assert torch.equal(values.to(expected.dtype), expected)


def test_compressed_tensors_other_schemes_are_still_loaded_by_transformers(tmp_path):
    stock = seeded_language_model(**WIDE)
    compress(deepcopy(stock), "W8A16", tmp_path)
    model = load_quantized(tmp_path)
    assert not formats_in(model)
    assert error(model(IDS).logits, stock(IDS).logits) < 0.1


def test_smollm2_answers_in_fp8(tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOL).requires_grad_(False)
    compress(original, "FP8_DYNAMIC", tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    with Omni(str(tmp_path)) as omni:
        assert len(formats_in(omni._stage.components["model"])) == 210
        assert "Paris" in omni.generate("What is the capital of France?", max_tokens=10)[0].text


def test_transformers_blockwise_fp8(tmp_path):
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    file = saved(seeded_language_model(**WIDE, head_dim=64), tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= quantize.convert({name: [tensors[name]]})
    save_file(tensors, file, {"format": "pt"})
    edit_json(tmp_path / "config.json", quantization_config=config.to_dict())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    matrices = matrices_of(load_quantized(tmp_path))
    assert len(matrices) == 14
    for layer, values in matrices.items():
        assert torch.equal(values, theirs.get_submodule(layer).weight)


ROTATED = {"per_channel": True, "convrot": True}


@pytest.mark.parametrize(
    ("layout", "options", "description"),
    [
        ("TensorCoreFP8Layout", {}, {"format": "float8_e4m3fn"}),
        ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
        ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
        ("TensorWiseINT8Layout", ROTATED, {"format": "int8_tensorwise", "convrot": True}),
    ],
)
def test_comfy_kitchen(tmp_path, layout, options, description):
    from comfy_kitchen.tensor import QuantizedTensor

    stock = seeded_language_model(hidden_size=256, intermediate_size=144)
    tensors, expected = stock.state_dict(), {}
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "up_proj.weight"))]:
        quantized = QuantizedTensor.from_float(tensors[name], layout, **options)
        layer = name.removesuffix(".weight")
        tensors |= quantized.state_dict(name)
        tensors[f"{layer}.comfy_quant"] = torch.tensor([*json.dumps(description).encode()]).byte()
        expected[layer] = quantized.dequantize()
    save_file(
        {name: t.contiguous() for name, t in tensors.items()}, file := tmp_path / "c.safetensors"
    )
    ours = matrices_of(load_quantized(saved(stock, tmp_path / "model"), file=file))
    # A rotation is a sum, which the two round in different orders.
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6 if options else 0)


def test_flux_at_its_real_width_gets_the_blocks_that_diffusers_gives_it(tmp_path):
    """diffusers' converter for Flux knows only the real width, so the blocks are random bytes."""
    config = {"num_layers": 1, "num_single_layers": 1}
    with torch.device("meta"):
        diffusers.FluxTransformer2DModel(**config).save_config(tmp_path)
    width = 3072
    shapes = {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer.linear": (64, width)}
    shapes["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in (("time_in", 256), ("vector_in", 768)):
        shapes |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    sizes = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
    sizes |= {"mlp.0": (4, 1), "mlp.2": (1, 4)}
    sizes = {f"double_blocks.0.{s}_{name}": sizes[name] for s in ("img", "txt") for name in sizes}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    sizes |= {f"single_blocks.0.{name}": size for name, size in single.items()}
    shapes |= {name: (rows * width, columns * width) for name, (rows, columns) in sizes.items()}

    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(file := tmp_path / "flux.gguf", "flux")
    for name, (rows, columns) in shapes.items():
        blocks = random.integers(0, 256, (rows, columns // 32 * 18), np.uint8)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        writer.add_tensor(f"{name}.bias", random.random(rows, np.float32))
    for block in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        for norm in ("query_norm", "key_norm"):
            writer.add_tensor(f"{block}.norm.{norm}.scale", random.random(128, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    ours = QuantizedComponent(diffusers.FluxTransformer2DModel, tmp_path, [file]).load(
        torch.float32
    )
    theirs = diffusers.FluxTransformer2DModel.from_single_file(
        str(file), config=str(tmp_path), quantization_config=diffusers.GGUFQuantizationConfig()
    )
    for name, expected in theirs.named_parameters():
        is_blocks = expected.dtype == torch.uint8
        own_name = name.replace(".weight", ".quantized_blocks") if is_blocks else name
        assert np.array_equal(ours.get_parameter(own_name).numpy(), expected.detach().numpy())
