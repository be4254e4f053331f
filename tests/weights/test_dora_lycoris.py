"""DoRA, LoHa and LoKr give the weights that PEFT gives, or that their own tools' formulas do."""

import logging
from copy import deepcopy

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from omni_core import optimize
from omni_core.config.lora import parse_loras
from omni_core.integrations.features import FusedLoras
from omni_core.plugin import InputError
from omni_core.weights.lora import edit
from omni_core.weights.quantized.layers import QuantizedLinear
from support import models, token_models
from support.loras import save_dora

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(edit, "CHUNK", 500)  # So that a product is made in several pieces.


def layers():
    return nn.ModuleDict(
        {
            "linear": nn.Linear(48, 36),
            "square": nn.Linear(16, 16),
            "conv": nn.Conv2d(24, 36, 3),
            "point": nn.Conv2d(24, 24, 1),
            "line": nn.Conv1d(24, 36, 3),
        }
    )


def adapted(model, loras, pipeline_class=None):
    """The weights of a copy of the model, with the adapters fused."""
    model = deepcopy(model)
    FusedLoras({"transformer": model}, pipeline_class, False).switch(parse_loras(loras))
    return model.state_dict()


def trained(base, config, folder):
    """Saves a seeded adapter with PEFT, and returns PEFT's model."""
    tuned = peft.get_peft_model(deepcopy(base), config)
    for name, parameter in tuned.named_parameters():
        if "magnitude" in name:
            parameter.data *= 0.5 + torch.rand_like(parameter)
        elif parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def write(path, tensors):
    save_file({key: value.contiguous() for key, value in tensors.items()}, path)
    return path


ALL = {"target_modules": ["linear", "square", "conv", "point", "line"]}
FLAT = {"target_modules": ["linear", "square", "conv", "point"]}
TUCKER = FLAT | {"use_effective_conv2d": True}
CONFIGS = {
    "dora": peft.LoraConfig(r=2, lora_alpha=3, use_dora=True, **ALL),
    "dora-rs": peft.LoraConfig(r=4, lora_alpha=3, use_dora=True, use_rslora=True, **ALL),
    "loha": peft.LoHaConfig(r=2, alpha=3, rank_pattern={"conv": 3}, **ALL),
    "loha-tucker": peft.LoHaConfig(r=2, alpha=3, alpha_pattern={"conv": 1}, **TUCKER),
    "lokr": peft.LoKrConfig(r=1, alpha=3, **ALL),
    "lokr-both": peft.LoKrConfig(r=1, alpha=3, decompose_both=True, **ALL),
    "lokr-tucker": peft.LoKrConfig(r=2, alpha=3, decompose_factor=3, **TUCKER),
    "lokr-full": peft.LoKrConfig(r=64, alpha=16, **ALL),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_that_peft_wrote_and_its_tensors_as_kohya_names_them(name, tmp_path):
    base, config = layers(), CONFIGS[name]
    tuned = trained(base, config, tmp_path)
    alphas = {}
    for layer in config.target_modules:
        module = tuned.base_model.model[layer]
        alphas[layer] = module.scaling["default"] * module.r["default"]
    expected = tuned.merge_and_unload().state_dict()
    assert_close(adapted(base, tmp_path), expected, **CLOSE)

    tensors = {f"lora_unet_{layer}.alpha": torch.tensor(x) for layer, x in alphas.items()}
    for key, tensor in load_file(tmp_path / "adapter_model.safetensors").items():
        key = key.replace("base_model.model.", "lora_unet_")
        if "magnitude" in key:
            key = key.partition(".")[0] + ".dora_scale"
            tensor = tensor.view(-1, *[1] * max(tensor.dim() - 1, 1))
        tensors[key.replace("lora_A", "lora_down").replace("lora_B", "lora_up")] = tensor
    scale = 1.0
    if name == "lokr-full":  # LyCORIS ignores the alpha of full matrices, which may overflow.
        tensors["lora_unet_conv.alpha"] = torch.tensor(1e10).half()
        scale = config.alpha / config.r
    kohya = {"path": write(tmp_path / "kohya.safetensors", tensors), "scale": scale}
    found = adapted(base, kohya)
    if name == "lokr-full":  # For a Conv1d, PEFT lays the product out in a way of its own.
        del found["line.weight"], expected["line.weight"]
    assert_close(found, expected, **CLOSE)


def test_a_dora_of_an_embedding_and_of_a_transposed_layer(tmp_path):
    from transformers.pytorch_utils import Conv1D

    base = nn.ModuleDict({"c": Conv1D(6, 4), "e": nn.Embedding(5, 4)})
    config = peft.LoraConfig(r=2, use_dora=True, target_modules=["c", "e"], fan_in_fan_out=True)
    tuned = trained(base, config, tmp_path).base_model.model
    found = deepcopy(base)
    found.load_state_dict(adapted(base, tmp_path))
    x, ids = torch.randn(3, 4), torch.arange(5)
    assert_close((found.c(x), found.e(ids)), (tuned.c(x), tuned.e(ids)), **CLOSE)


def test_doras_that_diffusers_saved_are_scaled_and_stacked_as_it_fuses_them(tmp_path):
    pipeline = models.stable_diffusion_pipeline()
    base, stack = deepcopy(pipeline.unet), []
    for name, scale, use_dora in (("a", 0.7, True), ("b", -0.4, False), ("c", 1.3, True)):
        config = peft.LoraConfig(r=2, lora_alpha=2, use_dora=use_dora, target_modules=["to_q"])
        tuned = trained(base, config, tmp_path / "peft").base_model.model
        pipeline.save_lora_weights(tmp_path / name, peft.get_peft_model_state_dict(tuned))
        pipeline.load_lora_weights(tmp_path / name)
        pipeline.fuse_lora(lora_scale=scale)
        pipeline.unload_lora_weights()
        stack.append({"path": tmp_path / name, "scale": scale})
    assert_close(adapted(base, stack), pipeline.unet.state_dict(), **CLOSE)


def decomposed(weight, delta, norms, strength):
    """kohya's DoRA, whose norms have 1 in every dimension that they are taken over."""
    moved = weight + delta
    over = [dim for dim, size in enumerate(norms.shape) if size == 1]
    return weight.lerp(moved * norms / moved.square().sum(over, keepdim=True).sqrt(), strength)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (1, 1)], ids=str)
def test_kohyas_magnitudes_along_either_axis_with_strengths(axes, tmp_path):
    base = layers()
    expected, stack = deepcopy(base.state_dict()), []
    for axis, strength in zip(axes, (0.6, -0.5), strict=True):
        tensors = {}
        for name, layer in base.items():
            shape = layer.weight.shape
            first, second = torch.randn(4, 2), torch.randn(shape[0] // 4, shape[1] // 2, *shape[2:])
            norms = 1 + torch.rand([size if dim == axis else 1 for dim, size in enumerate(shape)])
            tensors |= {f"{name}.lokr_w1": first, f"{name}.lokr_w2": second}
            tensors[f"{name}.dora_scale"] = norms
            delta = torch.kron(first.view(4, 2, *[1] * len(shape[2:])), second)
            key = f"{name}.weight"
            expected[key] = decomposed(expected[key], delta, norms, strength)
        path = write(tmp_path / f"{strength}.safetensors", tensors)
        stack.append({"path": path, "scale": strength})
    assert_close(adapted(base, stack), expected, **CLOSE)
    assert_close(adapted(base, {"path": path, "scale": 0}), base.state_dict(), atol=0, rtol=0)


def test_tucker_factors_of_a_convolution_and_trained_norms(tmp_path):
    base = nn.ModuleDict({"conv": nn.Conv2d(6, 4, 3, bias=False), "norm": nn.LayerNorm(4)})
    down, mid, up = torch.randn(2, 6, 1, 1), torch.randn(2, 2, 3, 3), torch.randn(4, 2, 1, 1)
    tensors = {"down.weight": down, "mid.weight": mid, "up.weight": up}
    tensors = {f"lycoris_conv.lora_{key}": value for key, value in tensors.items()}
    tensors |= {"lycoris_conv.alpha": torch.tensor(1), "lycoris_norm.w_norm": torch.ones(4)}
    found = adapted(base, write(tmp_path / "locon.safetensors", tensors))
    x, convolve = torch.randn(1, 6, 5, 5), nn.functional.conv2d
    expected = base.conv(x) + 0.5 * convolve(convolve(convolve(x, down), mid), up)
    assert_close(convolve(x, found["conv.weight"]), expected, **CLOSE)
    assert found["norm.weight"].eq(2).all()


@pytest.mark.parametrize("norms_shape", [(96, 1), (1, 32)])
def test_a_fused_layer_of_the_original_layout(norms_shape, tmp_path):
    model = token_models.flux()[0]
    names = [f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv"]
    shapes = {"w1_a": (96, 2), "w1_b": (2, 32), "w2_a": (96, 2), "w2_b": (2, 32)}
    factors = {f"hada_{role}": torch.randn(shape) for role, shape in shapes.items()}
    a, b, c, d = factors.values()
    factors |= {"dora_scale": 1 + torch.rand(norms_shape), "alpha": torch.tensor(0.5)}
    tensors = {f"lora_unet_double_blocks_0_img_attn_qkv.{k}": x for k, x in factors.items()}
    found = adapted(model, write(tmp_path / "qkv.safetensors", tensors), diffusers.FluxPipeline)
    fused = torch.cat([model.state_dict()[name] for name in names])
    expected = decomposed(fused, 0.25 * (a @ b) * (c @ d), factors["dora_scale"], 1.0)
    assert_close(torch.cat([found[name] for name in names]), expected, **CLOSE)


@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.parametrize("offload", [False, "layer"])
def test_they_stay_unmerged_on_quantized_layers(method, offload, tmp_path):
    model, run = token_models.flux()
    save_dora(path := tmp_path / "dora.safetensors", model)
    merged = deepcopy(model)
    optimize(model, quantization=method, offload=offload)
    quantized = {n: x for n, x in model.named_modules() if isinstance(x, QuantizedLinear)}
    for name, layer in quantized.items():
        merged.get_submodule(name).weight.data = layer.quantized.dequantize()
    with torch.no_grad():
        plain = run(model)
        expected = run(optimize(merged, lora=path))
        found = run(optimize(model, lora=path))
        assert all(layer.lora.rescales for layer in quantized.values())
        assert (found - expected).norm() < 0.03 * (plain - expected).norm()
        assert run(optimize(model, lora=False)).equal(plain)


def test_under_offload_a_dora_is_measured_on_the_base_weights(tmp_path):
    model, run = token_models.unet()
    for seed in (0, 1):
        save_dora(tmp_path / f"{seed}.safetensors", model, seed)
    with torch.no_grad():
        expected = run(optimize(deepcopy(model), lora=tmp_path / "1.safetensors"))
        first = run(optimize(model, lora=tmp_path / "0.safetensors", offload="layer"))
        assert_close(run(optimize(model, lora=tmp_path / "1.safetensors")), expected, **CLOSE)
    assert not first.allclose(expected, atol=0.01)


def test_a_wan_lora_goes_without_the_image_layers_that_the_model_lacks(tmp_path, caplog):
    def factors(*layers):
        shapes = {"lora_A": (2, 24), "lora_B": (24, 2)}
        return {
            f"diffusion_model.{layer}.{role}.weight": torch.ones(shape)
            for layer in layers
            for role, shape in shapes.items()
        }

    model = models.wan_transformer()
    image = factors("blocks.0.cross_attn.k_img", "blocks.1.cross_attn.v_img", "img_emb.proj.1")
    path = write(tmp_path / "i2v.safetensors", image | factors("blocks.0.cross_attn.k"))
    with caplog.at_level(logging.WARNING, "omni_core"):
        found = adapted(model, path, diffusers.WanImageToVideoPipeline)
    name = "blocks.0.attn2.to_k.weight"
    assert_close(found, model.state_dict() | {name: model.state_dict()[name] + 2})
    assert all(word in caplog.text for word in ("3 layers", "k_img", "v_img", "img_emb.proj.1"))
    loras = FusedLoras({"transformer": model}, None, allow_pickle=False)
    for stack, codes in ((path, ["partial_lora"]), (False, []), (path, ["partial_lora"])):
        loras.switch(parse_loras(stack))
        assert [notice.code for notice in loras.notices] == codes
    assert loras.notices[0].message.startswith("The LoRA i2v.safetensors is applied without 3")
    for unfit in (image, image | factors("blocks.0.cross_attn.k", "blocks.9.cross_attn.k")):
        with pytest.raises(InputError, match="match no layer"):
            adapted(model, write(path, unfit))
