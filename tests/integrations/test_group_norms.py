"""A GroupNorm stays accurate on the large channels-last tensors that fused blocks give it."""

import copy

import pytest
import torch

from omni_core import optimize
from support import error, models

PICTURES, VIDEOS = (2, 16, 700, 500), (2, 16, 3, 300, 400)


def norms(platform):
    """The decoder's last GroupNorm, stock and optimized."""
    vae = models.image_vae()
    ours = optimize(copy.deepcopy(vae), platform=platform)
    return vae.decoder.conv_norm_out, ours.decoder.conv_norm_out


def activations(shape):
    """Nearly flat, as a sky is, and different in each sample and channel."""
    levels = torch.randn(*shape[:2], *[1] * len(shape[2:])) + 3
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return (levels + 0.01 * torch.randn(shape)).contiguous(memory_format=layout)


@pytest.mark.parametrize("shape", [PICTURES, VIDEOS])
def test_the_error_does_not_grow_with_the_picture(shape):
    (stock, ours), x = norms("cpu"), activations(shape)
    with torch.no_grad():
        output, truth = ours(x), stock.double()(x.double().contiguous())
    assert error(output, truth) < 2e-5
    assert output.stride() == x.stride()


def test_gradients_pass_through_the_statistics():
    x, upstream = activations(PICTURES).requires_grad_(), torch.randn(PICTURES)
    stock, ours = norms("cpu")
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(stock(x.contiguous()), x, upstream)
        (gradient,) = torch.autograd.grad(ours(x), x, upstream)
    assert error(gradient, expected) < 2e-5


def test_without_kernels_the_result_is_torchs_own():
    (stock, ours), x = norms("reference"), activations(PICTURES)
    with torch.no_grad():
        assert torch.equal(ours(x), stock(x))
