"""Quantizes a float matrix to int8, FP8 or int4, a piece at a time and with no calibration."""

from collections.abc import Callable

import torch
from torch import Tensor

from omni_core.api import (
    Fp8Format,
    GgufFormat,
    InputError,
    Int8Format,
    QuantizedWeight,
    WeightFormat,
)
from omni_core.plugin.errors import unknown

# This many weights are widened to float32 at a time. A CPU wants them to stay in its cache, and an
# accelerator wants few launches.
_HOST_PIECE = 2**17
_DEVICE_PIECE = 2**24

_LARGEST_ROTATION = 64
_LARGEST_INT8 = 127
_LARGEST_FP8 = 448.0
_Q4_GROUP = 32
_LARGEST_Q4_WEIGHT = 7 * torch.finfo(torch.float16).max
# The search tries each of these as the code of a group's largest weight, before it is clamped.
_Q4_PEAK_CODES = (-6.8, -7.2, -7.6, -8.0, -8.4, -8.8)


def format_for(method: str, inputs: int) -> WeightFormat | None:
    """Returns the format in which a method stores rows of this width, or None if it cannot."""
    match method:
        case "int8":
            rotations = [size for size in Int8Format.ROTATIONS if size <= _LARGEST_ROTATION]
            return Int8Format(max(size for size in rotations if inputs % size == 0))
        case "fp8":
            return Fp8Format()
        case "int4":
            return None if inputs % _Q4_GROUP else GgufFormat("Q4_0")
    raise unknown("quantization method", method, _QUANTIZERS)


def quantize(matrix: Tensor, method: str, device: torch.device | None = None) -> QuantizedWeight:
    """Returns an [outputs, inputs] matrix as "int8", "fp8" or "int4", on the matrix's device.

    A matrix on the meta device gives tensors of the right sizes there, as a memory plan needs.

    Args:
        device: Where the arithmetic is done. By default that is the matrix's device too.
    """
    outputs, inputs = matrix.shape
    format = format_for(method, inputs)
    if format is None:
        raise InputError(f"int4 needs rows that are a multiple of {_Q4_GROUP} wide, not {inputs}.")
    tensors = {
        name: torch.empty(shape, dtype=dtype, device=matrix.device)
        for name, (dtype, shape) in format.layout(outputs, inputs).items()
    }
    if matrix.is_meta:
        return QuantizedWeight(format, (outputs, inputs), tensors)

    device = device or matrix.device
    step = max((_HOST_PIECE if device.type == "cpu" else _DEVICE_PIECE) // inputs, 1)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for start in range(0, outputs, step):
            piece = matrix[start : start + step]
            for name, rows in _QUANTIZERS[method](piece.to(device).float(), format).items():
                # As bytes, since not every device copies FP8.
                tensors[name][start : start + step].view(torch.uint8).copy_(rows.view(torch.uint8))
    return QuantizedWeight(format, (outputs, inputs), tensors)


def _int8(rows: Tensor, format: WeightFormat) -> dict[str, Tensor]:
    assert isinstance(format, Int8Format)
    rotated = format.rotate(rows.contiguous())
    scale = _row_scales(rotated, _LARGEST_INT8)
    return {"values": (rotated / scale[:, None]).round_().to(torch.int8), "scale": scale}


def _fp8(rows: Tensor, format: WeightFormat) -> dict[str, Tensor]:
    scale = _row_scales(rows, _LARGEST_FP8)
    scaled = (rows.contiguous() / scale[:, None]).clamp_(-_LARGEST_FP8, _LARGEST_FP8)
    return {"values": scaled.to(torch.float8_e4m3fn), "scale": scale}


def _row_scales(rows: Tensor, largest_code: float) -> Tensor:
    """Returns the scales that map each row's largest weight to the largest code. None is zero."""
    peaks = rows.abs().amax(dim=1)
    _require_below(peaks, torch.inf)
    return (peaks / largest_code).clamp_(min=torch.finfo(torch.float32).tiny)


def _int4(rows: Tensor, format: WeightFormat) -> dict[str, Tensor]:
    """Makes Q4_0 blocks: a float16 scale, and 32 codes from -8 to 7 that are stored plus 8."""
    # With a group in each column, the sums over a group run along whole vectors.
    groups = rows.reshape(-1, _Q4_GROUP).T.contiguous()
    highest, lowest = groups.amax(dim=0), groups.amin(dim=0)
    peak = torch.where(highest > -lowest, highest, lowest)
    _require_below(peak.abs(), _LARGEST_Q4_WEIGHT)

    # llama.cpp maps the peak to -8. A group keeps that scale unless the search has a better one.
    plain = (peak / -8).half()
    searched = _searched_scales(groups, peak).half()
    is_better = _q4_error(groups, searched.float()) < _q4_error(groups, plain.float())
    scale = torch.where(is_better, searched, plain)

    codes = _q4_codes(groups, scale.float()).add_(8)
    low, high = codes.chunk(2)
    packed = low.add_(high, alpha=16).to(torch.uint8).T
    blocks = torch.cat([scale[:, None].view(torch.uint8), packed], dim=1)
    return {"blocks": blocks.view(len(rows), -1)}


def _searched_scales(groups: Tensor, peak: Tensor) -> Tensor:
    """Rounds each group in several ways, and returns the least-squares scale of the best one."""
    best_scale = torch.zeros_like(peak)
    best_gain = torch.zeros_like(peak)
    for peak_code in _Q4_PEAK_CODES:
        codes = _q4_codes(groups, peak / peak_code)
        correlation = (codes * groups).sum(dim=0)
        scale = correlation / codes.square_().sum(dim=0).clamp_(min=1)
        gain = scale * correlation  # The squared error is the group's squared norm, less this.
        best_scale = torch.where(gain > best_gain, scale, best_scale)
        best_gain = torch.maximum(gain, best_gain)
    return best_scale


def _q4_codes(groups: Tensor, scale: Tensor) -> Tensor:
    inverse = scale.reciprocal().nan_to_num_(posinf=0, neginf=0)
    return (groups * inverse).round_().clamp_(-8, 7)


def _q4_error(groups: Tensor, scale: Tensor) -> Tensor:
    return _q4_codes(groups, scale).mul_(scale).sub_(groups).square_().sum(dim=0)


def _require_below(peaks: Tensor, limit: float) -> None:
    """Refuses weights that no scale can hold, since integer codes would hide them."""
    if not peaks.max() < limit:  # NaN fails too.
        raise InputError(f"It holds the weight {peaks.max():g}, which cannot be quantized.")


_QUANTIZERS: dict[str, Callable[[Tensor, WeightFormat], dict[str, Tensor]]] = {
    "int8": _int8,
    "fp8": _fp8,
    "int4": _int4,
}
