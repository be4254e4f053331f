"""Where the fused operators meet stock models. Their kernels here are the reference's."""

import copy
from functools import partial

import peft
import pytest
import torch
from diffusers.models.normalization import RMSNorm
from diffusers.models.resnet import ResnetBlock2D
from diffusers.pipelines.kolors.text_encoder import RMSNorm as KolorsNorm

from omni_core import explain, optimize
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.fusions import base as fusion
from support import error, models, token_models
from support.planted import fused_kernels, planted

WAN = {"rms_norm": 8, "rope": 4, "scaled_residual": 8}
FAMILIES = {
    "wan": (token_models.wan, WAN),
    "wan 2.2": (partial(token_models.wan, timestep_by_token=True), WAN),
    "flux": (token_models.flux, {"rope": 6}),
    "flux 2": (partial(token_models.flux, "Flux2"), {"rope": 6, "swiglu": 3}),
    "qwen-image": (token_models.qwen_image, {"rms_norm": 1, "rope": 4}),
    "z-image": (token_models.z_image, {"rms_norm": 13, "rope": 6, "swiglu": 3}),
    "h3": (token_models.h3, {"rms_norm": 10, "rope": 4, "swiglu": 3, "scaled_residual": 8}),
    "h3 vae": (token_models.h3_vae, {"rms_norm": 4, "rope": 4, "swiglu": 2, "scaled_residual": 4}),
}


@pytest.fixture(autouse=True)
def platform():
    with planted(*fused_kernels()):
        yield


def optimized(model):
    return optimize(copy.deepcopy(model), platform="planted")


def fused_calls(model):
    calls = kernel_calls(model)
    return {name: calls[name] for name in calls if name not in ("reference", "cast once")}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_on_the_operators(family):
    build, calls = FAMILIES[family]
    stock, run = build()
    fast = optimized(stock)
    assert error(run(fast), run(stock)) < 1e-5
    assert fused_calls(fast) == calls


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_keeps_the_dtype_and_the_accuracy(family):
    build, calls = FAMILIES[family]
    stock, run = build()
    fast, exact = optimized(stock), run(stock)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = run(fast), run(stock)
    assert output.dtype == expected.dtype
    assert error(output, exact) < 1.5 * error(expected, exact)
    assert fused_calls(fast) == calls


@pytest.mark.parametrize("family", FAMILIES)
def test_an_untested_diffusers_is_compared_first(family, monkeypatch):
    monkeypatch.setattr(fusion, "DIFFUSERS_IS_TESTED", False)
    stock, run = FAMILIES[family][0]()
    fast = optimized(stock)
    assert error(run(fast), run(stock)) < 1e-5
    assert fused_calls(fast).keys() >= FAMILIES[family][1].keys()
    assert "computes the block differently" not in explain(fast)


@pytest.mark.parametrize("family", ["flux", "h3 vae"])
def test_a_hook_on_a_norm_sees_what_it_would_have(family):
    stock, run = FAMILIES[family][0]()
    fast = optimized(stock)
    for model in (stock, fast):
        for name, layer in model.named_modules():
            if name.endswith("norm_k"):
                layer.register_forward_hook(lambda layer, inputs, output: output.abs())
    assert error(run(fast), run(stock)) < 1e-5
    assert "one of its layers has a hook" in explain(fast)


@pytest.mark.parametrize("family", ["wan", "qwen-image", "h3 vae"])
def test_lora_layers_keep_the_fusions(family):
    stock, run = FAMILIES[family][0]()
    fast, before = optimized(stock), run(stock)
    config = peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False)
    for model in (stock, fast):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(config, model)
    assert error(run(fast), run(stock)) < 1e-5 < error(run(stock), before)
    assert kernel_calls(fast)["rope"] == 4


def test_tables_of_the_wrong_length_get_the_stock_error():
    attention = optimized(token_models.flux()[0]).single_transformer_blocks[0].attn
    with pytest.raises(RuntimeError, match="must match the size"):
        attention(torch.randn(1, 9, 32), image_rotary_emb=torch.randn(2, 8, 16))


def test_gradients_flow_as_before():
    stock, run = token_models.h3_vae()
    fast = optimized(stock)
    with torch.enable_grad():
        for model in (stock, fast):
            run(model).square().sum().backward()
    assert torch.equal(fast.decoder.proj_in.weight.grad, stock.decoder.proj_in.weight.grad)
    assert fused_calls(fast) == {}


@pytest.mark.parametrize("weight", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rms_norm_gives_the_stock_dtype(dtype, weight):
    stock = models.shaken(RMSNorm(24, 1e-5, elementwise_affine=bool(weight))).to(weight)
    fast, x = optimized(stock), torch.randn(3, 24, dtype=dtype)
    assert fast(x).dtype == stock(x).dtype
    assert error(fast(x), stock(x)) < 1e-2
    assert kernel_calls(fast) == {"rms_norm": 2}


@pytest.mark.parametrize("kind", ["default", "scale_shift"])
def test_group_norm_runs_beside_torchs_convolution(kind):
    stock = models.unet(resnet_time_scale_shift=kind)
    fast, x = optimized(stock), torch.randn(2, 3, 16, 16)
    assert error(fast(x, 10).sample, stock(x, 10).sample) < 1e-5
    assert fused_calls(fast) == {"group_norm_silu": 16}


def test_group_norm_on_float16_with_bfloat16_weights_under_autocast():
    stock = models.shaken(ResnetBlock2D(in_channels=32, temb_channels=None)).bfloat16()
    fast, x = optimized(stock), torch.randn(2, 32, 6, 6).half()
    # As on a GPU, where autocast runs this norm in float32. On a CPU torch refuses the mixture.
    stock.norm1.float().register_forward_pre_hook(lambda layer, inputs: inputs[0].float())
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = fast(x, None), stock(x, None)
    assert output.dtype == expected.dtype
    assert error(output, expected) < 1e-2
    assert fused_calls(fast) == {"group_norm_silu": 2}


def test_another_class_named_rms_norm_is_left_alone():
    stock = KolorsNorm(8)
    stock.weight.normal_()
    x = torch.randn(2, 8)
    assert torch.equal(optimized(stock)(x), stock(x))
