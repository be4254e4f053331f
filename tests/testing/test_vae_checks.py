"""Conformance passes a right VAE kernel, and catches each planted fault."""

import pytest
import torch

from omni_core.api import Kernel, Limits
from omni_core.testing import kernels, vae
from omni_core.testing.subject import NotExercisedError, Subject, UnavailableError
from support.planted import planted

EVERY_DTYPE = {torch.float32, torch.float16, torch.bfloat16}


def kernel_of(operator, function, dtypes=(torch.float32,), declines=None):
    limits = Limits(dtypes=dtypes, features={"video", "audio"})
    return Kernel(
        name="planted",
        operator=operator,
        load=lambda: function,
        limits=limits,
        declines=declines,
        proven=True,
    )


def check(kernel):
    with planted(kernel) as selector:
        return kernels.check(kernel.operator, kernel.name, Subject(selector.backend, selector))


def check_tiled(kernel):
    with planted(kernel) as selector:
        return vae.check_tiled(kernel.operator, Subject(selector.backend, selector))


def right(call):
    return call.stock()


def repeats_the_first_sample(call):
    output = call.stock()
    return output[:1].expand_as(output)


def forgets_earlier_frames(call):
    output = call.stock().clone()
    if call.input.ndim == 5:
        output[:, :, -1:] = call.stock(call.input[:, :, -1:])
    return output


def spoils_the_last_row(call):
    output = call.stock().clone()
    output[..., -1, :] *= 0.9
    return output


def changes_the_weights(call):
    output = call.stock()
    next(call.vae.parameters()).zero_()
    return output


@pytest.mark.parametrize("operator", vae.OPERATORS)
def test_a_right_kernel_passes_in_every_dtype_and_in_tiles(operator):
    assert check(kernel_of(operator, right, EVERY_DTYPE)) == "15 cases"
    assert check_tiled(kernel_of(operator, right)).endswith(" tiles on planted")


@pytest.mark.parametrize("operator", vae.OPERATORS)
@pytest.mark.parametrize(
    ("wrong", "caught_by"),
    [
        (repeats_the_first_sample, "image .* relative error"),
        (spoils_the_last_row, "image .* relative error"),
        (forgets_earlier_frames, "wan-vae .* relative error"),
        (changes_the_weights, "image .* changed an input"),
    ],
)
def test_a_planted_fault_is_caught(operator, wrong, caught_by):
    with pytest.raises(AssertionError, match=f"^{caught_by}"):
        check(kernel_of(operator, wrong))


def test_an_encoder_must_give_the_variances_too():
    with pytest.raises(AssertionError, match="its output is"):
        check(kernel_of("vae_encode", lambda call: call.stock().chunk(2, dim=1)[0]))


@pytest.mark.parametrize("operator", vae.OPERATORS)
def test_a_kernel_that_replays_an_earlier_tile_is_caught(operator):
    outputs = {}

    def replays(call):
        return outputs.setdefault(call.input.shape, call.stock())

    with pytest.raises(AssertionError, match="the tiled result differed"):
        check_tiled(kernel_of(operator, replays))


def test_a_kernel_for_another_vae_is_not_counted_as_passing():
    kernel = kernel_of("vae_decode", right, declines=lambda problem: "it knows another VAE")
    with pytest.raises(UnavailableError, match="none of the tiny VAEs: image, audio, wan-vae"):
        check(kernel)
    with pytest.raises(NotExercisedError):
        check_tiled(kernel)
