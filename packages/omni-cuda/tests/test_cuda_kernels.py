"""Which kernel runs, on a stand-in, and that the stand-in is like the real binding."""

import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from omni_core import explain, optimize
from omni_core.api import Fp8Format, InputError, Int8Format
from omni_core.config.settings import resolve
from omni_core.kernels.attention import AttentionRequest
from omni_cuda import BACKEND
from support import error, models, oracle, vendors
from support.vendors import route, route_linear

gpu = partial(vendors.standing_in, BACKEND, __file__)
SPANS = {"spans": [[(3, 20)], [(9, 12), (30, 38)]]}


@pytest.mark.parametrize(
    ("architecture", "call", "kernel", "why_not_fa3"),
    [
        ("sm_90", {}, "cuda.fa3", None),
        ("sm_90", {"causal": True, "keys": 50}, "cuda.fa3", None),
        ("sm_90", {"queries": 1, "keys": 50, "dim": 128}, "cuda.fa3", None),
        ("sm_90", {"dim": 128}, "cuda.cudnn", "cuDNN is faster"),
        ("sm_90", {"dtype": torch.float16}, "cuda.cudnn", "the dtype is float16"),
        ("sm_90", {"dtype": torch.float16, "causal": True, "keys": 50}, "cuda.flash", "float16"),
        ("sm_90", SPANS, "triton.attention", "one launch is faster"),
        ("sm_90", {"keys": 2050, "spans": [[(2020, 2030)], []]}, "cuda.fa3", None),
        ("sm_90", {"dtype": torch.float32}, "reference", "the dtype is float32"),
        ("sm_90", {"dim": 384}, "reference", "the head size is 384"),
        ("sm_100", {}, "cuda.cudnn", "the architecture is sm_100"),
        ("sm_120", {}, "cuda.flash", "the architecture is sm_120"),
        ("sm_80", {}, "cuda.flash", "the architecture is sm_80"),
        ("sm_80", SPANS, "triton.attention", "the architecture is sm_80"),
        ("sm_75", {"dtype": torch.float16}, "reference", "the architecture is sm_75"),
    ],
)
def test_selection(architecture, call, kernel, why_not_fa3):
    with gpu(architecture) as selector:
        ran, refusals = route(selector, **call)
    assert ran == kernel
    assert why_not_fa3 in refusals["cuda.fa3"] if why_not_fa3 else not refusals


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("sm_70", "float16"), ("sm_75", "float16"), ("sm_80", "bfloat16"), ("sm_120", "bfloat16")],
)
def test_the_dtype_follows_the_architecture(architecture, dtype):
    with gpu(architecture) as selector:
        assert resolve({}, selector.backend.defaults).dtype == dtype
        assert selector.platform.check_dtype(getattr(torch, dtype)) is None
        warning = selector.platform.check_dtype(torch.bfloat16)
    assert "only emulates bfloat16" in warning if dtype == "float16" else warning is None


@pytest.mark.parametrize(
    ("architecture", "dtype", "key_heads", "dim", "kernel"),
    [
        ("sm_75", torch.float16, 4, 64, "reference"),
        ("sm_75", torch.float16, 2, 64, "cuda.efficient"),
        ("sm_75", torch.float16, 4, 20, "cuda.efficient"),
        ("sm_70", torch.bfloat16, 4, 512, "cuda.efficient"),
        ("sm_90", torch.float32, 2, 64, "cuda.efficient"),
        ("sm_90", torch.bfloat16, 4, 512, "reference"),
    ],
)
def test_no_call_is_left_to_torchs_unbounded_math(architecture, dtype, key_heads, dim, kernel):
    q, (k, v) = torch.randn(2, 9, 4, dim).to(dtype), torch.randn(2, 2, 9, key_heads, dim).to(dtype)
    with gpu(architecture) as selector:
        q, k, v = (x.to(selector.platform.device()) for x in (q, k, v))
        output, choice = AttentionRequest(q, k, v, causal=True).run(selector, None)
        exact = oracle.attention(q.cpu(), k.cpu(), v.cpu(), causal=True)
        assert (choice.kernel.name, output.dtype) == (kernel, dtype)
        assert error(output.cpu(), exact) < 1e-2


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "install `omni-cuda[fa3]`"),
        ("raise ImportError('libcudart.so.13: cannot open')", "libcudart.so.13"),
        ("def flash_attn_func(q, **options): return q", "on first use it differed"),
    ],
)
def test_a_binding_that_is_absent_or_broken_is_explained(source, reason, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", None)
    if source:
        (tmp_path / "fa3_fwd_interface.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["fa3_fwd_interface"]
    with gpu(fa3=False) as selector:
        block = models.unet().mid_block.attentions[0].bfloat16()
        x = torch.randn(1, 64, 3, 3).bfloat16()
        expected = block(x)
        assert error(optimize(block, platform="cuda")(x), expected) < 2e-2
        assert "cuda.cudnn: 1 call" in explain(block)
        assert reason in explain(block)
        with pytest.raises(InputError, match="refuses this call"):
            route(selector, kernel="cuda.fa3")


def test_streams_events_and_graphs_use_torch_cuda(monkeypatch):
    log = []

    @contextmanager
    def scope(name):
        log.append(f"enter {name}")
        yield
        log.append(f"leave {name}")

    monkeypatch.setattr(torch.cuda, "Stream", lambda: "side")
    monkeypatch.setattr(torch.cuda, "stream", scope)
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=lambda: log.append(1)))
    monkeypatch.setattr(
        torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: log.append(3), pool=object)
    )
    monkeypatch.setattr(
        torch.cuda, "graph", lambda graph, capture_error_mode, stream=None: scope("graph")
    )
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: "main")
    monkeypatch.setattr(torch.cuda, "set_stream", log.append)
    platform = BACKEND.factory()
    stream = platform.stream()
    for _ in range(2):
        with stream:
            platform.event()
    replay, output = platform.capture(lambda: log.append(2) or "output")
    replay()
    assert (output, log.pop()) == ("output", 3)
    assert log == [*["enter side", 1, "leave side"] * 2, "enter graph", 2, "leave graph", "main"]
    with pytest.raises(ZeroDivisionError):
        platform.capture(lambda: 1 / 0)
    assert log[-2:] == ["enter graph", "main"]

    def rejected():
        raise RuntimeError("operation not permitted when stream is capturing")

    log.clear()
    monkeypatch.setattr(platform, "device", lambda: torch.device("cpu"))
    with pytest.raises(RuntimeError, match="not permitted"):
        platform.capture(rejected)
    assert log == ["enter graph", "enter graph", "leave graph", "main"]  # A second one mends torch.


@pytest.mark.parametrize(
    ("architecture", "weight_format", "kernel"),
    [
        ("sm_80", Int8Format(), "triton.int8_linear"),
        ("sm_89", Fp8Format(), "triton.fp8_linear"),
        ("sm_80", Fp8Format(), "triton.weight_only_linear"),
        ("sm_75", Int8Format(), "reference"),
    ],
)
def test_quantized_products(architecture, weight_format, kernel):
    with gpu(architecture) as selector:
        assert route_linear(selector, weight_format)[0] == kernel


@pytest.mark.lane
@pytest.mark.filterwarnings("ignore")
def test_the_stand_in_is_like_the_wheel():
    wheel = vendors.wheel("fa3-fwd==0.0.3")
    for function in vendors.stand_in_of(__file__)["FA3"].values():
        vendors.assert_same_signature(function, wheel.read("fa3_fwd_interface.py"))
    built = {}
    exec(wheel.read("fa3_fwd_config.py"), built)
    flags = built["CONFIG"]["build_flags"]
    assert flags["FLASHATTENTION_DISABLE_FP16"]
    needed = ("VARLEN", "HDIM64", "HDIM96", "HDIM128", "HDIM192", "HDIM256")
    assert not any(flags[f"FLASHATTENTION_DISABLE_{name}"] for name in needed)
