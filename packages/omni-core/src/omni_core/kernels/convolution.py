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


def convolution_problem(call: Convolution, general: Problem) -> Problem:
    """Returns what selection needs to know about a call.

    `general` is the problem with no shape, of this input or of the enclosing block's. A block works
    it out once, for all of its convolutions.
    """
    x, norm = call.input, call.norm
    tensors = [x, call.weight, call.bias, call.history, call.sample_bias, call.residual]
    if norm is not None:
        tensors += norm.weight, norm.bias
    features = _features(
        general.features | tensor_features(general.dtype, tensors),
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
    return Problem("convolution", general.device_type, general.dtype, features, call.shape)


@cache
def _features(general: frozenset[str], *used: bool) -> frozenset[str]:
    """Adds the features that are used, given a flag for each of `_FEATURES` in its order."""
    return general.union(compress(_FEATURES, used))
