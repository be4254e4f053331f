"""Describes a convolution for kernel selection. A small model's step does this a hundred times."""

from functools import cache
from itertools import compress

from omni_core.api import Convolution, GroupNorm, Problem, RmsNorm
from omni_core.kernels.limits import tensor_features

_FEATURES = (
    "video",
    "group_norm",
    "rms_norm",
    "silu",
    "upsample",
    "strided",
    "history",
    "sample_bias",
    "residual",
    "output_scale",
)


def convolution_problem(call: Convolution, block: Problem) -> Problem:
    """Returns what selection needs to know about a call.

    `block` is the `outline` of the input, or of the input of the block that makes the call.
    """
    x, norm = call.input, call.norm
    tensors = [x, call.weight, call.bias, call.history, call.sample_bias, call.residual]
    if norm is not None:
        tensors += norm.weight, norm.bias
    features = _features(
        block.features | tensor_features(block.dtype, tensors),
        x.ndim == 5,
        type(norm) is GroupNorm,
        type(norm) is RmsNorm,
        call.silu,
        call.upsample,
        call.stride != 1,
        call.history is not None,
        call.sample_bias is not None,
        call.residual is not None,
        call.output_scale != 1,
    )
    return Problem("convolution", block.device_type, block.dtype, features, call.shape)


@cache
def _features(general: frozenset[str], *used: bool) -> frozenset[str]:
    """Adds the features that are used, given a flag for each of `_FEATURES` in its order."""
    return general.union(compress(_FEATURES, used))
