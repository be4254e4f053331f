"""Attention that is restated gives way to whatever its user has changed."""

import copy

import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from torch.nn import functional

from omni_core import optimize
from omni_core.integrations import sdpa
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels import reference
from support import error, models
from support.planted import attention_kernel, fused_kernels, planted


@pytest.fixture(autouse=True)
def platform():
    kernel = attention_kernel(reference.attention, features={"additive_mask"})
    with planted(kernel, *fused_kernels()):
        yield


def plain():
    module = Attention(16, cross_attention_dim=12, heads=2, dim_head=8, dropout=0.5)
    return module, {"encoder_hidden_states": torch.randn(2, 5, 12)}, AttnProcessor2_0


def flux():
    module = FluxAttention(16, heads=2, dim_head=8, added_kv_proj_dim=16, dropout=0.5)
    arguments = {"encoder_hidden_states": torch.randn(2, 5, 16)}
    return module, arguments | {"image_rotary_emb": torch.randn(2, 12, 8)}, FluxAttnProcessor


class Pair:
    def __init__(self, build):
        module, self.arguments, self.processor_class = build()
        self.stock = models.shaken(module).eval()
        self.fast = optimize(copy.deepcopy(module), platform="planted")
        self.x = torch.randn(2, 7, 16)

    def output(self):
        """Returns the optimized module's output, once it has been compared with the stock one's."""
        outputs = []
        for module in (self.fast, self.stock):
            torch.manual_seed(0)
            output = module(self.x, **self.arguments)
            outputs.append(torch.cat(output, 1) if isinstance(output, tuple) else output)
        assert error(*outputs) < 1e-5
        return outputs[0]


@pytest.fixture(params=[plain, flux])
def pair(request):
    return Pair(request.param)


def test_a_plain_call_reaches_the_kernel_with_no_function_mode(pair, monkeypatch):
    monkeypatch.setattr(sdpa.AttentionScope, "run_routed", None)
    pair.output()
    assert kernel_calls(pair.fast)["planted"] == 1


def doubled(layer, inputs, output):
    return 2 * output


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.to_v.register_forward_hook(doubled),
        lambda module: module.to_out[1].register_forward_hook(doubled),
        lambda module: module.train(),
    ],
)
def test_hooks_and_dropout_apply(pair, change):
    before = pair.output()
    change(pair.stock), change(pair.fast)
    assert error(pair.output(), before) > 1e-2


def test_a_mask_applies(pair):
    before = pair.output()
    shape = (2, 7, 5) if pair.processor_class is AttnProcessor2_0 else (2, 1, 12, 12)
    pair.arguments["attention_mask"] = torch.randn(shape)
    assert error(pair.output(), before) > 1e-2
    assert kernel_calls(pair.fast)["planted"] == 2


def test_a_replacement_for_torchs_attention_is_called(pair, monkeypatch):
    before = pair.output()
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda query, *args, **kwargs: query
    )
    assert error(pair.output(), before) > 1e-2


def test_a_replacement_for_the_processors_code_is_called(pair, monkeypatch):
    before, stock_call = pair.output(), pair.processor_class.__call__

    def call(processor, module, x, *args, **kwargs):
        return stock_call(processor, module, -x, *args, **kwargs)

    monkeypatch.setattr(pair.processor_class, "__call__", call)
    assert error(pair.output(), before) > 1e-2


def test_another_processor_and_a_residual_apply():
    pair = Pair(plain)
    for module in (pair.stock, pair.fast):
        module.residual_connection, module.rescale_output_factor = True, 2.0
    pair.output()
    pair.fast.set_processor(AttnProcessor())
    pair.output()
    assert kernel_calls(pair.fast)["not routed"] == 1


def test_the_backend_that_diffusers_is_set_to_is_used(monkeypatch):
    pair = Pair(flux)
    scopes, run_routed = [], sdpa.AttentionScope.run_routed

    def noted(scope, *args, **kwargs):
        scopes.append(scope)
        return run_routed(scope, *args, **kwargs)

    monkeypatch.setattr(sdpa.AttentionScope, "run_routed", noted)
    with attention_backend("_native_math"):
        pair.output()
    assert len(scopes) == 1
