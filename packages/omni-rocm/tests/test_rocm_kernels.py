"""Which kernel runs, on a stand-in. AMD publishes no wheel to compare the stand-in with."""

import copy
from functools import partial

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock
from torch.profiler import profile

from omni_core import explain, optimize
from omni_core.api import Fp8Format, chunked_attention
from omni_core.config.settings import resolve
from omni_core.kernels.attention import AttentionRequest
from omni_rocm import BACKEND
from omni_rocm.kernels import sdpa
from support import error, models, vendors
from support.vendors import route, route_linear

gpu = partial(vendors.standing_in, BACKEND, __file__)
SPANS = {"spans": [[(3, 20)], [(9, 12), (30, 38)]]}


@pytest.mark.parametrize(
    ("architecture", "call", "kernel"),
    [
        ("gfx942", {}, "rocm.aiter"),
        ("gfx942", SPANS, "rocm.aiter"),
        ("gfx942", {"dim": 384}, "rocm.sdpa"),
        ("gfx942", {"dtype": torch.float32, **SPANS}, "rocm.math"),
        ("gfx90a", {}, "rocm.flash_attn"),
        ("gfx1100", {}, "rocm.sdpa"),
        ("gfx1100", SPANS, "triton.attention"),
        ("gfx1100", {"dim": 384}, "rocm.math"),
        ("gfx1151", {}, "rocm.sdpa"),
        ("gfx1151", SPANS, "triton.attention"),
        ("gfx1102", {}, "triton.attention"),
        ("gfx1030", {}, "rocm.math"),
        ("gfx908", {"mask": torch.randn(2, 1, 40, 40)}, "rocm.math"),
    ],
)
def test_selection(architecture, call, kernel):
    with gpu(architecture) as selector:
        assert route(selector, **call)[0] == kernel


@pytest.mark.parametrize("architecture", ["gfx1101", "gfx1200"])
def test_sdpa_runs_only_where_torch_fuses_it(architecture, monkeypatch):
    variable, masked = (
        "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
        {"mask": torch.randn(2, 1, 40, 40)},
    )
    monkeypatch.delenv(variable, raising=False)
    with gpu(architecture) as selector:
        assert route(selector)[0] == "triton.attention"
        kernel, refusals = route(selector, **masked)
    assert kernel == "rocm.math"
    assert f"{variable}=1" in refusals["rocm.sdpa"]
    monkeypatch.setenv(variable, "1")
    with gpu(architecture) as selector:
        assert route(selector)[0] == route(selector, **masked)[0] == "rocm.sdpa"


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("gfx906", "float16"),
        ("gfx1030", "float16"),
        ("gfx908", "bfloat16"),
        ("gfx90a", "bfloat16"),
        ("gfx942", "bfloat16"),
        ("gfx1100", "bfloat16"),
    ],
)
def test_the_dtype_follows_the_architecture(architecture, dtype):
    with gpu(architecture) as selector:
        assert resolve({}, selector.backend.defaults).dtype == dtype
        assert selector.platform.check_dtype(getattr(torch, dtype)) is None
        warning = selector.platform.check_dtype(torch.bfloat16)
    assert "only emulates bfloat16" in warning if dtype == "float16" else warning is None


def test_an_unrelated_aiter_is_refused():
    with gpu(libraries={"aiter": {}}) as selector:
        kernel, refusals = route(selector)
    assert kernel == "rocm.sdpa"
    assert "has no attention" in refusals["rocm.aiter"]
    assert "No module named 'flash_attn'" in refusals["rocm.flash_attn"]


@pytest.mark.parametrize("pixels", [1, 4])
@pytest.mark.parametrize("known", [True, False])
def test_the_wan_vae_head_avoids_a_corrupting_kernel(pixels, known, monkeypatch):
    if not known:
        monkeypatch.setattr(sdpa, "RADEON", set())
    stock, x = models.shaken(WanAttentionBlock(384)), torch.randn(1, 384, 1, pixels, pixels)
    with gpu("gfx1100"):
        fast = optimize(copy.deepcopy(stock), platform="rocm")
        assert error(fast(x), stock(x)) < 1e-5
        assert "rocm.math: 1 call" in explain(fast)
        assert ("can be wrong" if known else "on first use it differed") in explain(fast)


def test_math_goes_in_chunks(monkeypatch):
    monkeypatch.setattr(chunked_attention, "_MAX_SCORES", 1 << 14)
    with gpu("gfx1030") as selector:
        options = {"spans": [[(100, 300)], []]}
        assert route(selector, torch.float32, 512, dim=8, **options)[0] == "rocm.math"
        request = AttentionRequest(*torch.randn(3, 2, 512, 1, 8), **options)
        with profile(profile_memory=True) as recorded:
            request.run(selector, None)
    assert 0 < max(event.self_cpu_memory_usage for event in recorded.events()) <= 4 << 14


def test_math_has_gradients():
    tensors = torch.randn(3, 1, 9, 2, 8, requires_grad=True)
    with gpu("gfx1030") as selector, torch.enable_grad():
        q, k, v = tensors
        runs = [AttentionRequest(q, k, v, True).run(selector, name) for name in (None, "reference")]
        losses = [output.square().sum() for output, _ in runs]
        ours, exact = (torch.autograd.grad(loss, tensors, retain_graph=True) for loss in losses)
    assert runs[0][1].kernel.name == "rocm.math"
    assert error(ours[0], exact[0]) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "kernel"),
    [("gfx950", "triton.fp8_linear"), ("gfx942", "triton.weight_only_linear")],
)
def test_fp8_weights_never_reach_fnuz_instructions(architecture, kernel):
    with vendors.standing_in(BACKEND, __file__, architecture) as selector:
        assert route_linear(selector, Fp8Format())[0] == kernel
