"""The work around a block's products goes into them. The kernel here does that work with torch."""

import copy
from collections import Counter
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
from diffusers.models.attention_processor import AttnProcessor, IPAdapterAttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from torch import nn

from omni_core import explain, optimize
from omni_core.api import Int8Format, Limits
from omni_core.integrations.fusions import base as fusion
from omni_core.kernels.linear import FUSED_FEATURES, linear, linear_problem
from omni_core.testing.linear_cases import random_weight
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.quantized.layers import QuantizedLinear
from support import error, models, token_models
from support.planted import fused_kernels, linear_kernel, planted


def t5(kind):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=9, feed_forward_proj="gated-gelu", **sizes
    )
    model, ids = getattr(transformers, f"{kind}Model")(config), torch.randint(9, (2, 5))
    return model.eval(), lambda model: model(ids, decoder_input_ids=ids[:, :3])[0]


def clip():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(num_hidden_layers=1, hidden_act="gelu", **sizes)
    ids = torch.randint(9, (2, 5))
    return models.shaken(transformers.CLIPTextModel(config)), lambda model: model(ids)[0]


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{part}_{name}": sizes[name] for name in sizes for part in ("encoder", "decoder")}
    config = transformers.WhisperConfig(d_model=16, num_mel_bins=4, max_source_positions=5, **sizes)
    sound, ids = torch.randn(2, 4, 10), torch.randint(9, (2, 3))
    model = models.shaken(transformers.WhisperModel(config))
    return model, lambda model: model(sound, decoder_input_ids=ids)[0]


# How many calls hold each kind of fused work.
WAN = {"layer_norm": 6, "stacked": 4, "gelu_tanh": 2, "gate": 4, "residual": 6}
QWEN = {"layer_norm": 4, "stacked": 2, "gelu_tanh": 2, "gate": 4, "residual": 4}
UNET = {"layer_norm": 4, "stacked": 2, "gelu": 1, "gate": 1, "residual": 3}
T5 = {"stacked": 2, "gelu_tanh": 2, "gate": 2}
MODELS = {
    "wan": (token_models.wan, WAN),
    "wan 2.2": (partial(token_models.wan, timestep_by_token=True), WAN),
    "flux": (
        token_models.flux,
        {"layer_norm": 6, "stacked": 3, "gelu_tanh": 3, "gate": 5, "residual": 5},
    ),
    "qwen-image": (token_models.qwen_image, QWEN),
    "qwen-image edit": (token_models.qwen_image_edit, QWEN),
    "z-image": (token_models.z_image, {"rms_norm": 6, "stacked": 6, "swiglu": 3}),
    "h3": (token_models.h3, {"rms_norm": 4, "stacked": 5, "swiglu": 3, "gate": 4, "residual": 4}),
    "sd3": (
        token_models.sd3,
        {"layer_norm": 7, "stacked": 5, "gelu_tanh": 3, "gate": 6, "residual": 6},
    ),
    "sd 1.5": (token_models.unet, UNET),
    "sdxl": (partial(token_models.unet, use_linear_projection=True), UNET),
    "t5": (partial(t5, "T5"), T5),
    "umt5": (partial(t5, "UMT5"), T5),
    "clip": (clip, {"stacked": 1, "gelu": 1}),
    "whisper": (whisper, {"layer_norm": 1, "stacked": 2, "gelu": 1, "residual": 1}),
}


@pytest.fixture
def work():
    """Serves the platform "planted", and counts the fused work that its linear kernel is given."""
    counts = Counter()

    def counting(call):
        counts.update(linear_problem(call).features & FUSED_FEATURES)
        if call.residual is not None:
            counts["residual"] += 1
        return linear(call)

    with planted(replace(linear_kernel(), load=lambda: counting), *fused_kernels()):
        yield counts


def optimized(model):
    return optimize(copy.deepcopy(model), platform="planted")


def quantize(model):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                weight = random_weight(Int8Format(rotation=4), *layer.weight.shape)
                setattr(parent, name, QuantizedLinear(weight, layer.bias, torch.float32).eval())


@pytest.mark.parametrize("name", MODELS)
def test_a_models_work_goes_into_its_products(name, work):
    build, expected = MODELS[name]
    stock, run = build()
    fast = optimized(stock)
    assert error(run(fast), run(stock)) < 1e-5
    work.clear()  # A class from outside diffusers was also compared with its stock forward.
    run(fast)
    assert work == expected
    assert "linear_fusion" not in explain(fast)


@pytest.mark.parametrize("name", ["wan", "flux", "h3", "sd 1.5", "t5"])
def test_quantized_layers_are_fused_too(name, work):
    stock, run = MODELS[name][0]()
    quantize(stock)
    assert error(run(optimized(stock)), run(stock)) < 1e-5
    assert work["stacked"] >= 2


@pytest.mark.parametrize("name", ["flux", "qwen-image", "sd3", "sd 1.5", "t5"])
def test_blocks_stay_stock_where_the_kernel_fuses_nothing(name):
    stock, run = MODELS[name][0]()
    bare = replace(linear_kernel(), limits=Limits(dtypes={torch.float32}))
    with planted(bare):
        assert torch.equal(run(optimized(stock)), run(stock))


@pytest.mark.parametrize("name", ["wan", "flux", "sd3"])
def test_an_untested_diffusers_is_compared_first(name, work, monkeypatch):
    monkeypatch.setattr(fusion, "DIFFUSERS_IS_TESTED", False)
    stock, run = MODELS[name][0]()
    fast = optimized(stock)
    assert error(run(fast), run(stock)) < 1e-5
    assert "computes the block differently" not in explain(fast)
    assert work["gate"]


@pytest.mark.parametrize("name", ["wan", "flux", "sd 1.5"])
def test_under_autocast_the_residuals_keep_their_precision(name, work):
    stock, run = MODELS[name][0]()
    fast, exact = optimized(stock), run(stock)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = run(fast), run(stock)
    assert output.dtype == expected.dtype
    assert error(output, exact) < 1.5 * error(expected, exact)
    assert not work


@pytest.mark.parametrize(
    "path", ["attn1", "attn1.to_k", "attn1.to_out.0", "norm1", "norm3", "ffn", "ffn.net.0.proj"]
)
def test_a_hook_sees_what_it_would_have(path, work):
    stock, run = token_models.wan()
    fast = optimized(stock)
    for model in (stock, fast):
        layer = model.blocks[0].get_submodule(path)
        layer.register_forward_pre_hook(lambda layer, inputs: (inputs[0].tanh(), *inputs[1:]))
        layer.register_forward_hook(lambda layer, inputs, output: output.abs())
    assert error(run(fast), run(stock)) < 1e-5
    assert "has a hook" in explain(fast)
    assert work["residual"] == WAN["residual"] - 1  # The other branches are still fused.


@pytest.mark.parametrize(("name", "target"), [("flux", "to_q"), ("sd 1.5", "to_v"), ("t5", "v")])
def test_a_peft_lora_is_honoured(name, target, work):
    stock, run = MODELS[name][0]()
    fast, before = optimized(stock), run(stock)
    for model in (stock, fast):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).eval()
    assert error(run(fast), run(stock)) < 1e-5 < error(run(stock), before)
    assert "it holds a peft." in explain(fast)


def test_an_unmerged_lora_is_honoured(work):
    stock, run = token_models.flux()
    quantize(stock)
    before = run(stock)
    lora = LoraEdit(down=torch.randn(2, 32), up=torch.randn(32, 2), dense=None)
    stock.transformer_blocks[0].attn.to_v.lora = lora
    fast = optimized(stock)
    assert error(run(fast), run(stock)) < 1e-5 < error(run(stock), before)
    assert "unmerged LoRA" in explain(fast)


def test_other_processors_get_the_normalized_input(work):
    block = token_models.unet()[0].mid_block.attentions[0].transformer_blocks[0]
    block.attn1.set_processor(AttnProcessor())
    block.attn2.set_processor(IPAdapterAttnProcessor2_0(32, 12))
    fast = optimized(block)
    inputs = torch.randn(2, 6, 32), None, (torch.randn(2, 5, 12), [torch.randn(2, 1, 4, 12)])
    assert error(fast(*inputs), block(*inputs)) < 1e-5
    assert "its attention processor is IPAdapterAttnProcessor2_0" in explain(fast)
    assert work["residual"] == 1


def test_fluxs_ip_adapter_keeps_its_third_output(work):
    block = token_models.flux()[0].transformer_blocks[0]
    block.attn.set_processor(FluxIPAdapterAttnProcessor(32, 12))
    inputs = torch.randn(2, 6, 32), torch.randn(2, 5, 32), torch.randn(2, 32)
    options = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 12)]}}
    fast = optimized(block)
    assert error(fast(*inputs, **options)[1], block(*inputs, **options)[1]) < 1e-5


def test_joined_projections_are_left_to_diffusers(work):
    stock, run = token_models.wan()
    stock.fuse_qkv_projections()
    fast = optimized(stock)
    assert error(run(fast), run(stock)) < 1e-5
    assert "has joined its projections" in explain(fast)


class HalvingWeight(torch.Tensor):
    """Has a product of its own, as torchao's quantized weights do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is nn.functional.linear:
                return function(args[0], args[1] / 2, *args[2:])
            result = function(*args, **kwargs or {})
        return result.as_subclass(cls) if function is torch.Tensor.detach else result


@pytest.mark.parametrize("platform", ["planted", "cpu"])
@pytest.mark.parametrize("name", ["flux", "sd 1.5", "t5"])
def test_a_weight_of_a_tensor_subclass_keeps_its_own_product(name, platform, work):
    model, run = MODELS[name][0]()
    expected = run(model)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter((layer.weight * 2).as_subclass(HalvingWeight), False)
    assert error(run(optimize(model, platform=platform)), expected) < 1e-5


def test_a_class_that_is_changed_after_optimize_is_honoured(work):
    stock, run = token_models.unet()
    fast, before = optimized(stock), run(stock)
    for model in (stock, fast):
        block = model.mid_block.attentions[0].transformer_blocks[0]
        block.__class__ = type("Skipped", (type(block),), {"forward": lambda self, x, **_: x})
    assert error(run(fast), run(stock)) < 1e-5 < error(run(stock), before)


def test_an_attention_module_may_be_compiled_alone(work):
    stock, run = token_models.flux()
    fast = optimized(stock)
    fast.transformer_blocks[0].attn.compile(backend="eager")
    assert error(run(fast), run(stock)) < 1e-5
    assert "its attention is compiled" in explain(fast)


@pytest.mark.parametrize("oddity", ["one prompt for two pictures", "shared projections"])
def test_what_stock_flux_accepts_still_runs(oddity, work):
    block = token_models.flux()[0].transformer_blocks[0]
    prompts = 2
    if oddity == "shared projections":
        block.attn.add_q_proj, block.attn.to_add_out = block.attn.to_q, block.attn.to_out[0]
    else:
        prompts = 1
    inputs = torch.randn(2, 6, 32), torch.randn(prompts, 5, 32), torch.randn(2, 32)
    for output, expected in zip(optimized(block)(*inputs), block(*inputs), strict=True):
        assert error(output, expected) < 1e-5


def test_gradients_flow_as_before(work):
    stock, run = token_models.flux()
    fast = optimized(stock)
    with torch.enable_grad():
        for model in (stock, fast):
            run(model).square().sum().backward()
    torch.testing.assert_close(fast.x_embedder.weight.grad, stock.x_embedder.weight.grad)
    assert not work
