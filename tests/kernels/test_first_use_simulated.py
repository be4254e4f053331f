"""The check on a kernel's first use, on the simulated device: its memory, and what it catches."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from omni_core.api import (
    Convolution,
    GroupNorm,
    GroupNormSilu,
    InputError,
    InputNorm,
    Kernel,
    Limits,
    Linear,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
    VaeDecode,
)
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.selection import Selector
from omni_core.testing.simulated import BACKEND, SimulatedPlatform, as_kernel

pytestmark = pytest.mark.simulated

HALF = torch.bfloat16
FEATURES = {"group_norm", "silu", "layer_norm", "norm"}


def randn(*shape):
    return torch.randn(shape, dtype=HALF).to("sim")


def decode(latents):
    """Stands for a VAE, whose activations are many times the size of its output."""
    return latents.repeat(1, 8, 1, 1).tanh()[:, :3].clone()


def group_norm(channels):
    return GroupNorm(groups=32, epsilon=1e-5, weight=randn(channels), bias=randn(channels))


def tokens():
    return randn(4, 2047, 256)


# Each output has about 2 million elements, and the dimensions that are cut end in a partial block.
CALLS = {
    "attention": lambda: AttentionRequest(randn(4, 1023, 8, 64), *randn(2, 4, 40, 8, 64)),
    "rms_norm": lambda: RmsNormalization(input=tokens(), epsilon=1e-5, dtype=HALF),
    "rope": lambda: Rope(
        input=randn(4, 2047, 4, 64), cos=randn(1, 2047, 64), sin=randn(1, 2047, 64), epsilon=1e-5
    ),
    "swiglu": lambda: SwiGlu(input=tokens(), gate=tokens()),
    "scaled_residual": lambda: ScaledResidual(
        input=tokens(), scale=tokens(), residual=tokens(), dtype=HALF
    ),
    "group_norm_silu": lambda: GroupNormSilu(
        input=randn(4, 64, 127, 64), norm=group_norm(64), dtype=HALF
    ),
    "linear": lambda: Linear(
        input=randn(8191, 32),
        weight=randn(256, 32),
        norm=InputNorm(epsilon=1e-5, centered=True),
        activation="silu",
    ),
    "convolution": lambda: Convolution(
        input=randn(2, 32, 1023, 32),
        weight=randn(32, 32, 3, 3),
        padding=(1, 1, 1, 1),
        norm=group_norm(32),
        silu=True,
    ),
}


@pytest.fixture(autouse=True)
def smaller_slices(simulated, monkeypatch):
    """So that these calls are cut as finely as those of a real model."""
    monkeypatch.setattr("omni_core.kernels.slices.MIN_ELEMENTS", 2**12)


def selector_of(operator, function):
    limits = Limits(dtypes={HALF}, features=FEATURES, max_head_dim=64, views=True)
    kernel = Kernel(name="planted", operator=operator, load=lambda: function, limits=limits)
    return Selector(BACKEND, SimulatedPlatform([kernel]))


def right_kernel(operator):
    """Computes on the host in float32, so that it needs no device memory but for its output."""

    def compute(call):
        if operator == "convolution":
            call = replace(call, input=call.input.float(), weight=call.weight.float())
            call.norm = replace(call.norm, weight=call.norm.weight.float())
        return reference.JUDGES[operator](call).to(HALF)

    return as_kernel(compute, "planted")


def run(selector, call):
    if isinstance(call, AttentionRequest):
        return call.run(selector, None)[0]
    return selector.apply(call)


def spoiled(output, where, value=0.0):
    output = output.clone()
    output[where] = value
    return output


@pytest.mark.parametrize("operator", CALLS)
def test_the_check_needs_little_memory_and_catches_faults_at_the_ends(simulated, operator):
    call, calls = CALLS[operator](), []
    kernel = right_kernel(operator)
    selector = selector_of(operator, lambda call: calls.append(call) or kernel(call))
    before = simulated.used
    with simulated.counting() as counts:
        output = run(selector, call)
    assert (len(calls), selector.retired()) == (1, {})
    assert counts.peak - before < 1.15 * output.nbytes

    # One row, or one head of one row, is wrong. A NaN is found wherever it is.
    depth = {"attention": 3, "rope": 3, "linear": 1}.get(operator, 2)
    last_row = (-1, slice(None), -1) if operator == "convolution" else (-1,) * depth
    first_row = (0, slice(None), 0) if operator == "convolution" else (0,) * depth
    elsewhere = tuple(size // 3 for size in output.shape)
    faults = [spoiled(output, last_row), spoiled(output, first_row), output[:-1]]
    for wrong in [*faults, spoiled(output, elsewhere, torch.nan)]:
        selector = selector_of(operator, lambda call, wrong=wrong: wrong)
        replacement = run(selector, call)
        assert "planted" in selector.retired()
        assert replacement is not wrong


def test_an_input_that_is_not_finite_neither_retires_a_kernel_nor_proves_it(simulated):
    call = SwiGlu(input=randn(512, 64), gate=randn(512, 64))
    call.input[100, 3] = torch.nan
    selector = selector_of("swiglu", right_kernel("swiglu"))
    for _ in range(2):
        with simulated.counting() as counts:
            assert run(selector, call).isnan().sum() == 1
        assert counts.waits.total() > 1
    assert not selector.retired()


def vae_call(*shape):
    return VaeDecode(vae=torch.nn.Identity(), latents=randn(*shape), stock=decode)


def vae_kernel(call, spoil=lambda pixels: pixels):
    return spoil(as_kernel(decode)(call.latents))


def test_a_vae_is_judged_a_sample_at_a_time(simulated):
    call, peaks = vae_call(8, 4, 32, 32), []
    for work in (call.stock, partial(selector_of("vae_decode", vae_kernel).apply, call)):
        before = simulated.used
        with simulated.counting() as counts:
            work()
        peaks.append(counts.peak - before)
    assert peaks[1] < peaks[0] / 5
    selector = selector_of("vae_decode", partial(vae_kernel, spoil=partial(spoiled, where=-1)))
    selector.apply(call)
    assert "differed" in selector.retired()["planted"]


def test_a_vae_kernel_is_judged_on_a_corner_if_the_library_has_no_room(simulated):
    call = vae_call(1, 4, 256, 256)
    expected = call.stock().cpu()
    simulated.capacity = simulated.used + 2 * expected.nbytes
    selector = selector_of("vae_decode", vae_kernel)
    assert torch.equal(selector.apply(call).cpu(), expected)
    selector = selector_of("vae_decode", partial(vae_kernel, spoil=torch.neg_))
    with pytest.raises(torch.OutOfMemoryError):  # Only the library is left.
        selector.apply(call)
    assert "differed" in selector.retired()["planted"]


def test_a_kernel_whose_library_cannot_allocate_is_not_retired(simulated):
    errors = [RuntimeError("Triton Error [CUDA]: out of memory")]

    def kernel(call):
        if errors:
            raise errors.pop()
        return reference.swiglu(call)

    call = SwiGlu(input=randn(4, 8), gate=randn(4, 8))
    selector = selector_of("swiglu", kernel)
    with pytest.raises(RuntimeError, match="out of memory"):
        selector.apply(call)
    selector.apply(call)
    assert not selector.retired()
    assert [route.kernel for route in selector.direct_routes] == ["planted"]


def test_nothing_is_checked_or_trusted_inside_a_capture(simulated):
    call = SwiGlu(input=randn(4, 8), gate=randn(4, 8))
    selector = selector_of("swiglu", as_kernel(lambda call: call.input + 1, "wrong"))
    replay, output = simulated.platform.capture(lambda: selector.apply(call))
    replay()
    assert torch.equal(output.cpu(), reference.swiglu(call).cpu())
    (route,) = selector.direct_routes
    assert route.kernel == "reference"
    assert "a graph is being captured" in dict(route.refusals)["planted"]

    selector = selector_of("attention", right_kernel("attention"))
    request = AttentionRequest(*randn(3, 1, 4, 2, 8))
    with pytest.raises(InputError, match="once before capturing"):
        simulated.platform.capture(lambda: request.run(selector, "planted"))
    request.run(selector, "planted")
    simulated.platform.capture(lambda: request.run(selector, "planted"))
