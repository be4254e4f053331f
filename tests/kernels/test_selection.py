"""Kernel selection, with kernels planted by the tests."""

from dataclasses import replace

import pytest
import torch

from omni_core.api import (
    OPERATORS,
    Attention,
    Convolution,
    InputError,
    Kernel,
    Limits,
    Linear,
    OmniError,
    Platform,
    SwiGlu,
)
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.kernels.selection import Selector
from omni_core.weights.offload.resident import Resident
from support import error, oracle


def planted(function=reference.attention, limits=(), **changes):
    fields = {"name": "planted", "operator": "attention", "load": lambda: function, "proven": True}
    declared = {"dtypes": {torch.float32}, "max_head_dim": 64, "features": {"causal"}}
    return Kernel(**fields | changes, limits=Limits(**declared | dict(limits)))


def selector_with(*kernels):
    platform = reference.ReferencePlatform()
    platform.kernels = lambda: kernels
    return Selector(REFERENCE, platform)


def run(selector, wanted=None, tensors=None, **options):
    q, k, v = torch.randn(3, 1, 12, 2, 8) if tensors is None else tensors
    request = AttentionRequest(q, k, v, causal=True, **options)
    output, choice = selector.run(request.problem(), wanted, request.prepare)
    assert error(output, oracle.attention(q, k, v, True, options.get("spans"))) < 1e-5
    return choice


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (
            planted(limits={"dtypes": {torch.bfloat16}}),
            "the dtype is float32; it supports bfloat16",
        ),
        (planted(limits={"features": ()}), "it does not support causal"),
        (planted(limits={"max_head_dim": 4}), "the head size is 8; it supports up to 4"),
        (
            planted(limits={"head_dim_multiple": 16}),
            "the head size is 8; it needs a multiple of 16",
        ),
        (planted(limits={"architectures": {"x1"}}), "the architecture is generic; it supports x1"),
        (planted(declines=lambda problem: f"{problem.shape.keys} keys"), "12 keys"),
        (planted(load=lambda: 1 / 0), "it failed to load (ZeroDivisionError: division by zero)"),
    ],
)
def test_a_refusal_is_kept_or_raised(kernel, reason):
    selector = selector_with(kernel, planted(name="next"))
    choice = run(selector)
    assert (choice.kernel.name, choice.route.refusals) == ("next", (("planted", reason),))
    with pytest.raises(InputError) as raised:
        run(selector, "planted")
    assert reason in str(raised.value)


@pytest.mark.parametrize("changes", [{"approximate": True}, {"slower": lambda problem: "slow"}])
def test_approximate_and_slower_kernels_run_only_by_name(changes):
    selector = selector_with(planted(**changes))
    assert run(selector).is_reference
    assert run(selector, "planted").kernel.name == "planted"


def test_a_causal_kernel_is_not_given_spans():
    choice = run(selector_with(planted()), spans=[[(2, 7)]])
    assert choice.route.refusals == (("planted", "it does not support intervals"),)


def test_selection_is_cached_by_problem():
    asked = []
    selector = selector_with(planted(declines=asked.append))
    for length in (12, 12, 13, 12):
        run(selector, tensors=torch.randn(3, 1, length, 2, 8))
    assert [problem.shape.keys for problem in asked] == [12, 13]


@pytest.mark.parametrize("views", [False, True])
def test_views_are_realigned(views):
    def picky(call):
        for tensor in (call.query, call.key, call.value):
            assert tensor.data_ptr() % 32 == 0
            assert tensor.stride() == (8, 8, 8, 1)
        return reference.attention(call)

    tensors = torch.randn(1, 1, 1, 25)[..., 1:].chunk(3, dim=-1)
    kernel = planted(picky, {"alignment": 32, "views": views})
    assert run(selector_with(kernel), tensors=tensors).kernel is kernel


@pytest.mark.parametrize(
    "wrong",
    [
        lambda call: reference.attention(replace(call, causal=False, intervals=None)),
        lambda call: reference.attention(call) * torch.nan,
        lambda call: reference.attention(call).transpose(1, 2),
        lambda call: 1 / 0,
    ],
)
def test_an_unproven_kernel_that_is_wrong_is_retired(wrong, caplog):
    selector = selector_with(planted(wrong, proven=False))
    run(selector, tensors=torch.zeros(3, 1, 12, 2, 8))  # A warm-up must not earn it trust.
    choice = run(selector)
    assert choice.is_reference
    assert choice.route.refusals[0][1].startswith("on first use it")
    assert "will not be used" in caplog.text
    with pytest.raises(InputError, match="on first use"):
        run(selector, "planted")


def test_an_unproven_kernel_that_is_right_is_checked_once(monkeypatch):
    checks = []
    monkeypatch.setitem(
        reference.JUDGES, "attention", lambda call: checks.append(1) or reference.attention(call)
    )
    selector = selector_with(planted(proven=False))
    assert [run(selector).kernel.name for _ in range(3)] == ["planted"] * 3
    assert len(checks) == 1


class SmallDevice(Platform):
    """A stand-in: torch's meta device, with 1 GiB free."""

    device_type = "meta"

    def memory(self):
        return 2**30, 2**30


def test_resident_placement_moves_weights_or_refuses_first():
    small, large = torch.nn.Linear(4, 4), torch.nn.Module()
    large.register_buffer("table", torch.empty(1).expand(2**29))
    with pytest.raises(OmniError, match=r"need 2\.0 GiB.* 1\.0 GiB free"):
        Resident().install({"small": small, "large": large}, SmallDevice())
    assert not small.weight.is_meta
    Resident().install({"small": small}, SmallDevice())
    assert small.weight.is_meta


def test_autocast_casts_the_inputs_and_the_mask_and_is_then_off():
    def half(call):
        assert {x.dtype for x in (call.query, call.key, call.value, call.mask)} == {torch.bfloat16}
        assert not torch.is_autocast_enabled("cpu")
        return reference.attention(call)

    kernel = planted(half, {"dtypes": {torch.bfloat16}, "features": {"additive_mask"}})
    (q, k, v), mask = torch.randn(3, 1, 12, 2, 8), torch.randn(1, 1, 12, 12)
    with torch.autocast("cpu", torch.bfloat16):
        output, choice = AttentionRequest(q, k, v, mask=mask).run(selector_with(kernel), None)
    assert choice.kernel is kernel
    assert error(output, oracle.attention(q, k, v, mask=mask)) < 2e-2


def test_a_kernel_for_an_unknown_operator_is_refused_with_the_list():
    assert set(OPERATORS) == reference.KERNELS.keys() == reference.JUDGES.keys()
    with pytest.raises(OmniError, match=r"unknown operator, 'vae'\. .* attention, .*vae_decode"):
        selector_with(planted(operator="vae"))


def test_a_kernel_that_raises_on_first_use_is_listed_as_retired():
    selector = selector_with(planted(lambda call: 1 / 0, proven=False))
    assert run(selector).is_reference
    assert "raised ZeroDivisionError" in selector.retired()["planted"]


def test_a_stage_applies_any_call_but_attention_and_each_is_counted():
    selector = selector_with(planted(reference.convolution, operator="convolution"))
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    output = selector.apply(Convolution(input=x, weight=weight))
    assert torch.equal(output, torch.nn.functional.conv2d(x, weight))
    selector.apply(Linear(input=x[0, 0], weight=x[0, 1]))
    selector.apply(SwiGlu(input=x, gate=x))
    assert [(route.operator, route.kernel) for route in selector.direct_routes] == [
        ("convolution", "planted"),
        ("linear", "reference"),
        ("swiglu", "reference"),
    ]
    with pytest.raises(InputError, match=r"call omni_core\.attend"):
        selector.apply(Attention(query=x, key=x, value=x, scale=1.0))
