"""Draws cases for convolution and the fused operators. The reference in float64 gives answers."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from omni_core.api import (
    Convolution,
    Experts,
    GroupNorm,
    GroupNormSilu,
    Problem,
    Projection,
    QuantizedWeight,
    RmsNorm,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
)
from omni_core.kernels import reference
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.limits import general_problem
from omni_core.kernels.selection import Choice, Selector
from omni_core.testing.case import Draw, Scenario
from omni_core.testing.linear_cases import FORMATS, draw_linear


@dataclass
class _OperatorCase:
    call: Convolution | Fused

    def problem(self) -> Problem:
        if isinstance(self.call, Convolution):
            return convolution_problem(self.call, general_problem("convolution", self.call.input))
        return fused_problem(self.call)

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]:
        return selector.run(self.problem(), kernel, lambda kernel: self.call)

    def expected(self) -> tuple[Tensor, torch.dtype]:
        exact = reference.JUDGES[self.problem().operator](_in_float64(self.call))
        return exact, getattr(self.call, "dtype", self.call.input.dtype)


def _in_float64(value: Any) -> Any:
    """Returns a copy of a call, or of one of its fields, on the host and in float64."""
    if isinstance(value, QuantizedWeight):
        return value.dequantize().cpu().double()
    if isinstance(value, Projection):
        return Projection(*map(_in_float64, value))
    if isinstance(value, list):
        return [_in_float64(member) for member in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: _in_float64(getattr(value, f.name)) for f in fields(value)}
        )
    if isinstance(value, Tensor):
        return value.to("cpu", torch.float64 if value.is_floating_point() else None, copy=True)
    return torch.float64 if isinstance(value, torch.dtype) else value


def _weight(draw: Draw, *shape: int) -> Tensor | None:
    """Returns an optional weight, which is absent a third of the time."""
    weight = draw.tensor(*shape, dtype=draw.other_dtype())
    return draw.pick(None, weight, weight)


def _rows(draw: Draw, large: bool) -> tuple[int, int, int]:
    """Returns the batch size, length and width of a sequence of tokens."""
    if large:
        return draw.pick((1, 3, 5120), (2, 601, 24))
    return draw.pick(1, 3), draw.pick(1, 7, 33), draw.pick(2, 31, 64, 520)


def _rms_norm(draw: Draw, large: bool) -> _OperatorCase:
    shape = _rows(draw, large)
    x = draw.tensor(*shape, gain=draw.pick(1e-2, 1.0, 300.0))  # Its squares overflow float16.
    weight = _weight(draw, shape[2])
    return _OperatorCase(
        RmsNormalization(input=x, epsilon=1e-4, weight=weight, dtype=draw.other_dtype())
    )


def _rope(draw: Draw, large: bool) -> _OperatorCase:
    batch = draw.pick(1, 2)
    length = 19 if large else draw.pick(1, 3)
    heads, dim = draw.pick(1, 3, 40), draw.pick(8, 64, 96, 128)
    rotated = dim * 3 // 4 if draw.maybe("partial") else dim
    tables = batch if draw.maybe("sample_tables") else 1
    cos, sin = draw.tensor(2, tables, length, rotated, dtype=draw.other_dtype()).clamp_(-1, 1)
    x = draw.tensor(batch, length, heads, dim, gain=3.0)
    call = Rope(input=x, cos=cos, sin=sin, interleaved=draw.maybe("interleaved"))
    if draw.maybe("norm"):
        call.epsilon = 0.5
        call.weight = _weight(draw, dim)
    return _OperatorCase(call)


def _swiglu(draw: Draw, large: bool) -> _OperatorCase:
    *rows, width = _rows(draw, large)
    halves = draw.tensor(*rows, 2 * width, gain=draw.pick(1.0, 40.0)).chunk(2, dim=-1)
    x, gate = draw.pick(halves, halves[::-1], (draw.tensor(*rows, width), halves[0]))
    return _OperatorCase(SwiGlu(input=x, gate=gate))


def _scaled_residual(draw: Draw, large: bool) -> _OperatorCase:
    shape = _rows(draw, large)
    batch, length, width = shape
    scale, residual = (
        draw.tensor(draw.pick(1, batch), draw.pick(1, length), width, dtype=draw.other_dtype())
        for _ in range(2)
    )
    return _OperatorCase(
        ScaledResidual(
            input=draw.tensor(*shape),
            scale=scale.expand(shape),
            residual=residual.expand(shape),
            dtype=draw.other_dtype(),
        )
    )


def _linear(draw: Draw, large: bool, **options: Any) -> _OperatorCase:
    return _OperatorCase(draw_linear(draw, large, **options))


def _quantized_linear_scenarios() -> list[Scenario]:
    """Returns cases of few and of many rows for each format, as it is stored and as repacked."""
    scenarios = []
    for weight_format, repacks, large in product(FORMATS, (False, True), (False, True)):
        title = f"{weight_format}, {'repacked' if repacks else 'as stored'}"
        title += ", many rows" if large else ", few rows"
        make = partial(_linear, large=large, weight_format=weight_format, repacks=repacks)
        scenarios.append(Scenario(title, make))
    return scenarios


def _experts(draw: Draw, large: bool) -> _OperatorCase:
    """Draws a mixture in which some experts are far more popular, and the unchosen hold NaN."""
    tokens = draw.pick(30, 260) if large else draw.pick(1, 2, 5)
    experts, choices = (6, 4) if large else draw.pick((3, 1), (4, 2), (9, 2))
    width, inner = draw.pick((24, 40), (136, 8), (32, 72))
    scores = torch.rand(tokens, experts) + torch.rand(experts)
    scores[:, draw.pick(0, 1, -1)] = -1
    chosen = scores.topk(choices).indices
    is_chosen = torch.isin(torch.arange(experts), chosen)[:, None, None]

    def matrices(outputs: int, inputs: int) -> Tensor:
        values = torch.randn(experts, outputs, inputs) * inputs**-0.5
        return draw.as_input(values.where(is_chosen, torch.nan).to(draw.dtype))

    return _OperatorCase(
        Experts(
            input=draw.tensor(tokens, width),
            gate_and_up=matrices(2 * inner, width),
            down=matrices(width, inner),
            chosen=draw.as_input(draw.pick(chosen, chosen.T.contiguous().T)),
            weights=draw.tensor(tokens, choices, dtype=draw.other_dtype()),
            residual=draw.pick(None, draw.tensor(tokens, width)),
        )
    )


def _image(draw: Draw, *shape: int) -> Tensor:
    """Returns an image or a video, which is channels-last half of the time."""
    if draw.pick(False, True):
        return draw.tensor(*shape)
    batch, channels, *pixels = shape
    return draw.as_input(torch.randn(batch, *pixels, channels).to(draw.dtype)).movedim(-1, 1)


def _group_norm(draw: Draw, batch: int, groups: int, channels: int) -> GroupNorm:
    shape = draw.pick((channels,), (batch, channels))
    weight, bias = _weight(draw, *shape), _weight(draw, *shape)
    return GroupNorm(groups=groups, epsilon=1e-2, weight=weight, bias=bias)


def _group_norm_silu(draw: Draw, large: bool) -> _OperatorCase:
    batch = draw.pick(1, 2)
    groups = draw.pick(1, 3) if large else draw.pick(1, 4, 13)
    channels = groups * draw.pick(2, 3, 10)
    pixels = (47, 53) if large else draw.pick((1, 3), (5, 7), (8, 8))
    x = _image(draw, batch, channels, *pixels)
    x += draw.pick(0.0, 30.0)  # A mean far above the spread.
    norm = _group_norm(draw, batch, groups, channels)
    return _OperatorCase(GroupNormSilu(input=x, norm=norm, dtype=draw.other_dtype()))


def _convolution(draw: Draw, large: bool) -> _OperatorCase:
    batch, channels, size = draw.pick(1, 2), draw.pick(4, 12, 68), draw.pick(1, 3, 3)
    pixels = (37, 41) if large else (draw.pick(3, 8, 13), draw.pick(3, 6, 11))
    is_video = draw.maybe("video")
    frames = [draw.pick(1, 5)] if is_video else []
    depth = [3] if is_video else []
    outputs = draw.pick(3, 16, 70)
    weight = draw.tensor(outputs, channels, *depth, size, size, gain=channels**-0.5)
    call = Convolution(
        input=_image(draw, batch, channels, *frames, *pixels),
        weight=weight,
        bias=draw.pick(None, draw.tensor(outputs)),
        stride=2 if draw.maybe("strided") else 1,
        padding=draw.pick((1, 1, 1, 1), (0, 1, 0, 1)) if size == 3 else (0, 0, 0, 0),
        silu=draw.maybe("silu"),
        upsample=draw.maybe("upsample"),
        output_scale=0.5 if draw.maybe("output_scale") else 1.0,
    )
    if not is_video and draw.maybe("group_norm"):
        call.norm = _group_norm(draw, batch, 2, channels)
    elif draw.maybe("rms_norm"):
        call.norm = RmsNorm(epsilon=1e-2, weight=_weight(draw, channels))
    if is_video and draw.maybe("history"):
        call.history = _image(draw, batch, channels, draw.pick(1, 2), *pixels)
    if draw.maybe("sample_bias"):
        call.sample_bias = draw.tensor(draw.pick(1, batch), outputs)
    if draw.maybe("residual"):
        output_pixels = call.shape.out_height, call.shape.out_width
        call.residual = _image(draw, batch, outputs, *frames, *output_pixels)
    return _OperatorCase(call)


def _scenarios(make: Callable[..., _OperatorCase]) -> list[Scenario]:
    small = [Scenario(f"small {number}", partial(make, large=False)) for number in range(10)]
    large = [Scenario(f"large {number}", partial(make, large=True)) for number in range(2)]
    return small + large


SCENARIOS = {
    "convolution": _scenarios(_convolution),
    "linear": _scenarios(_linear) + _quantized_linear_scenarios(),
    "experts": _scenarios(_experts),
    "rms_norm": _scenarios(_rms_norm),
    "rope": _scenarios(_rope),
    "swiglu": _scenarios(_swiglu),
    "scaled_residual": _scenarios(_scaled_residual),
    "group_norm_silu": _scenarios(_group_norm_silu),
}
