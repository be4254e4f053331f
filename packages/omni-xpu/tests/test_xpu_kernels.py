"""Which kernel runs, on a stand-in, and that the stand-in is like the real bindings."""

import importlib.util
from functools import partial

import pytest
import torch

from omni_core.api import Fp8Format, Int8Format
from omni_core.config.settings import resolve
from omni_xpu import BACKEND
from support import error, vendors
from support.vendors import route, route_linear

gpu = partial(vendors.standing_in, BACKEND, __file__)
SPANS = {"spans": [[(3, 20)], [(9, 12), (30, 38)]]}


@pytest.mark.parametrize(
    ("machine", "call", "kernel", "reason"),
    [
        ({}, {}, "xpu.flash", ""),
        ({}, {"queries": 25, "keys": 40, **SPANS}, "xpu.flash", ""),
        ({}, {"dim": 160}, "xpu.sdpa", "it is built for"),
        ({}, {"dim": 512}, "xpu.sdpa", "the head size is 512"),
        ({}, {"dim": 96}, "xpu.flash", ""),
        ({}, {"dim": 96, "causal": True}, "xpu.sdpa", "for causal attention it is built for"),
        ({}, {"dim": 192, "causal": True}, "xpu.flash", ""),
        ({}, {"dim": 192}, "xpu.sdpa", "for full attention it is built for"),
        ({}, {"dim": 192, **SPANS}, "xpu.ipex", "for spans and padding it is built for"),
        ({}, {"mask": torch.randn(2, 1, 40, 40)}, "xpu.sdpa", "additive_mask"),
        ({"architecture": "Intel(R) Data Center GPU Max 1550"}, {}, "xpu.sdpa", "not reliable"),
        ({"flash": False}, {}, "xpu.sdpa", "libsycl.so.8 is missing"),
        ({"flash": False}, {"scale": 0.2, **SPANS}, "xpu.ipex", "libsycl"),
        ({"flash": False, "ipex": False}, SPANS, "reference", "it needs torch 2.8"),
    ],
)
def test_selection(machine, call, kernel, reason):
    with gpu(**machine) as selector:
        ran, refusals = route(selector, **call)
    assert ran == kernel
    assert reason in " ".join(refusals.values()) if reason else not refusals


@pytest.mark.parametrize(
    ("xmx", "dtype"),
    [(False, "float16"), (True, "bfloat16")],
)
def test_the_dtype_follows_the_matrix_engines(xmx, dtype):
    with gpu(xmx=xmx) as selector:
        assert resolve({}, selector.backend.defaults).dtype == dtype
        assert selector.platform.check_dtype(getattr(torch, dtype)) is None
        warning = selector.platform.check_dtype(torch.bfloat16)
    assert "only emulates bfloat16" in warning if dtype == "float16" else warning is None


def test_events_are_the_kind_that_any_stream_waits_for(monkeypatch):
    class Event(str):
        def record(self):
            self.recorded = True

    monkeypatch.setattr(torch, "Event", Event)
    event = BACKEND.factory().event()
    assert (event, event.recorded) == ("xpu", True)


def test_quantized_products():
    with vendors.standing_in(BACKEND, __file__) as selector:
        assert route_linear(selector, Int8Format(), outputs=5) == ("xpu.int8_linear", {})
        assert route_linear(selector, Fp8Format())[0] == "xpu.fp8_linear"
        kernel, refusals = route_linear(selector, Fp8Format(), outputs=5)
    assert kernel == "reference"
    assert "multiples of 16" in refusals["xpu.fp8_linear"]


def test_an_old_torch_leaves_quantized_products_to_the_reference(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0+xpu"))
    with vendors.standing_in(BACKEND, __file__) as selector:
        kernel, refusals = route_linear(selector, Int8Format())
    assert kernel == "reference"
    assert "needs torch 2.10" in refusals["xpu.int8_linear"]


@pytest.mark.lane
@pytest.mark.filterwarnings("ignore")
def test_the_flash_stand_in_is_like_the_wheel(tmp_path):
    name = "vllm_xpu_kernels/flash_attn_interface.py"
    wheel = vendors.wheel("vllm-xpu-kernels==0.1.16.2")
    stand_in = vendors.stand_in_of(__file__)["flash_attn_varlen_func"]
    vendors.assert_same_signature(stand_in, wheel.read(name))

    # The vendor's own torch fallback shows how its kernel aligns causal masks and groups heads.
    spec = importlib.util.spec_from_file_location("interface", wheel.extract(name, tmp_path))
    spec.loader.exec_module(real := importlib.util.module_from_spec(spec))
    assert (real.FA2_AVAILABLE, type(real.FA2_UNAVAILABLE_REASON)) == (False, str)
    q, (k, v) = torch.randn(7, 4, 64).half(), torch.randn(2, 15, 2, 64).half()
    cu_q, cu_k = torch.tensor([[0, 2, 7], [0, 6, 15]], dtype=torch.int32)
    theirs = real._fallback_varlen_attn(q, k, v, cu_q, cu_k, None, None, 0.2, True, (-1, -1), 0.0)
    ours = stand_in(q, k, v, 5, cu_q, 9, cu_k, softmax_scale=0.2, causal=True)
    assert error(ours, theirs[0]) < 5e-3


@pytest.mark.lane
@pytest.mark.filterwarnings("ignore")
def test_the_ipex_stand_in_has_the_wheels_signature():
    wheel = vendors.wheel("intel-extension-for-pytorch==2.8.0")
    source = wheel.read("intel_extension_for_pytorch/llm/functional/fusions.py")
    vendors.assert_same_signature(vendors.stand_in_of(__file__)["varlen_attention"], source)


@pytest.mark.ipex
def test_the_ipex_stand_in_has_the_wheels_quirks():
    from intel_extension_for_pytorch.llm.functional import varlen_attention

    q, (k, v) = torch.randn(3, 4, 64).bfloat16(), torch.randn(2, 8, 2, 64).bfloat16()
    cu_q, cu_k = torch.tensor([[0, 3], [0, 8]], dtype=torch.int32)
    theirs, ours = (
        function(q, k, v, q * 0, cu_q, cu_k, None, 3, 8, 0.0, 5.0, False, True, False, None)
        for function in (varlen_attention, vendors.stand_in_of(__file__)["varlen_attention"])
    )
    assert error(ours, theirs) < 1e-2
