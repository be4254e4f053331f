"""Convolves by Winograd's method or directly, with the norm, SiLU, biases and residual fused."""

from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from omni_core.api import Convolution, ConvolutionShape, GroupNorm, Kernel, Limits, Problem, RmsNorm
from omni_cpu import _native

_FEATURES = {
    "video",
    "history",
    "group_norm",
    "rms_norm",
    "silu",
    "upsample",
    "strided",
    "sample_bias",
    "residual",
    "output_scale",
}
_CPU = torch.device("cpu")
_NORMS = {type(None): _native.Norm.none, GroupNorm: _native.Norm.group, RmsNorm: _native.Norm.rms}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def kernel(isa: str, proven: bool) -> Kernel:
    """Returns the record of the convolution kernel for one instruction set."""
    return Kernel(
        name="cpu.convolution",
        operator="convolution",
        load=lambda: partial(convolve, isa),
        limits=Limits(dtypes={torch.float32}, features=_FEATURES),
        declines=_declines,
        slower=_slower,
        proven=proven,
    )


def _declines(problem: Problem) -> str | None:
    shape: ConvolutionShape = problem.shape
    depth, height, width = shape.filter
    if depth > 3 or (height, width) not in ((1, 1), (3, 3)):
        return f"the filter is {depth}x{height}x{width}; it supports 1x1 and 3x3, up to 3 deep"
    if shape.stride > 2:
        return f"the stride is {shape.stride}; it supports 1 and 2"
    if not all(0 <= side < height for side in shape.padding):
        return f"the padding is {shape.padding}; it supports less than the filter's size"
    if shape.in_channels > _native.MAX_CHANNELS:
        return f"there are {shape.in_channels} channels; it supports {_native.MAX_CHANNELS}"
    if min(shape.in_channels, shape.out_channels, shape.out_height, shape.out_width) < 1:
        return "the input or the output is empty"
    return None


def _slower(problem: Problem) -> str | None:
    shape: ConvolutionShape = problem.shape
    if problem.features - {"strided"}:  # Fusion saves passes over memory at any size.
        return None
    winograd = shape.filter[-1] == 3 and shape.stride == 1
    if shape.in_channels < (48 if winograd else 128):
        return "torch is faster for a bare convolution with so few input channels"
    return None


def convolve(isa: str, call: Convolution) -> Tensor:
    """Runs a convolution in the native library. The output is channels-last."""
    x, weight, norm = call.input, call.weight, call.norm
    output = torch.empty_strided(*_output_layout(call.shape, x.ndim), dtype=x.dtype, device=_CPU)
    if not weight.is_contiguous():
        weight = weight.contiguous(memory_format=_CHANNELS_LAST[x.ndim])
    _native.convolve(
        isa,
        torch.get_num_threads(),
        to_dlpack(output),
        _channels_last_dlpack(x),
        to_dlpack(weight),
        call.stride,
        call.padding[2],  # At the top.
        call.padding[0],  # At the left.
        call.upsample,
        _NORMS[type(norm)],
        norm.groups if isinstance(norm, GroupNorm) else 1,
        norm.epsilon if norm else 0.0,
        _contiguous_dlpack(norm.weight) if norm else None,
        _contiguous_dlpack(norm.bias) if norm else None,
        call.silu,
        _channels_last_dlpack(call.history),
        _contiguous_dlpack(call.bias),
        _contiguous_dlpack(call.sample_bias),
        _channels_last_dlpack(call.residual),
        call.output_scale,
    )
    return output


@lru_cache(maxsize=4096)
def _output_layout(shape: ConvolutionShape, rank: int) -> tuple[torch.Size, tuple[int, ...]]:
    frames = (shape.frames,) if rank == 5 else ()
    size = (shape.batch, shape.out_channels, *frames, shape.out_height, shape.out_width)
    template = torch.empty(size, device="meta", memory_format=_CHANNELS_LAST[rank])
    return template.shape, template.stride()


def _channels_last_dlpack(tensor: Tensor | None) -> object:
    if tensor is not None and tensor.stride(1) != 1:
        tensor = tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])
    return None if tensor is None else to_dlpack(tensor)


def _contiguous_dlpack(tensor: Tensor | None) -> object:
    return None if tensor is None else to_dlpack(tensor.contiguous())
