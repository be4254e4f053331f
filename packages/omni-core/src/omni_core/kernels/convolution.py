"""Describes a convolution for kernel selection."""

from omni_core.api import Convolution, GroupNorm, Problem
from omni_core.kernels.limits import circumstances


def convolution_problem(call: Convolution) -> Problem:
    x, norm = call.input, call.norm
    tensors = [call.weight, call.bias, call.history, call.sample_bias, call.residual]
    if norm is not None:
        tensors += [norm.weight, norm.bias]
    features = circumstances(x, tensors)
    for name, used in (
        ("video", x.dim() == 5),
        ("group_norm" if isinstance(norm, GroupNorm) else "rms_norm", norm is not None),
        ("silu", call.silu),
        ("upsample", call.upsample),
        ("strided", call.stride != 1),
        ("history", call.history is not None),
        ("sample_bias", call.sample_bias is not None),
        ("residual", call.residual is not None),
        ("output_scale", call.output_scale != 1),
    ):
        if used:
            features.add(name)
    return Problem("convolution", x.device.type, x.dtype, frozenset(features), call.shape)
