"""Draws calls of the linear operator, with every weight format and every kind of fused work."""

from typing import Any

import torch
from torch import Tensor

from omni_core.api import (
    Fp8Format,
    GgufFormat,
    InputNorm,
    Int8Format,
    Linear,
    Nvfp4Format,
    Projection,
    QuantizedWeight,
    WeightFormat,
)
from omni_core.kernels.linear import NARROW_WEIGHT_FEATURES
from omni_core.testing.case import Draw

FORMATS: tuple[WeightFormat, ...] = (
    *(Int8Format(rotation) for rotation in (64, 256, 1)),
    Fp8Format(),
    Fp8Format(group=128),
    Nvfp4Format(),
    *map(GgufFormat, ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")),
)
"""The formats that conformance draws."""

_ACTIVATIONS: tuple[Any, ...] = ("gelu", "gelu_tanh", "silu", "swiglu")
# For each GGUF type, the offsets of the float16 numbers in a block, and a size for each that gives
# weights of about 0.05.
_BLOCK_SCALES = {
    "Q8_0": {0: 7e-4},
    "Q4_0": {0: 1e-2},
    "Q4_1": {0: 1e-2, 2: -7e-2},
    "Q5_0": {0: 5e-3},
    "Q5_1": {0: 5e-3, 2: -7e-2},
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q5_K": {0: 1e-4, 2: 1.5e-3},
    "Q6_K": {208: 4e-5},
}


def random_weight(weight_format: WeightFormat, outputs: int, inputs: int) -> QuantizedWeight:
    """Returns a matrix on the host whose codes are random, and whose values are about 0.05."""
    layout = weight_format.layout(outputs, inputs)

    def random_bytes(name: str) -> Tensor:
        return torch.randint(0, 256, layout[name].shape, dtype=torch.uint8)

    def near(size: float, shape: tuple[int, ...]) -> Tensor:
        return size * (0.5 + torch.rand(shape, dtype=torch.float32))

    if isinstance(weight_format, GgufFormat):
        stored = random_bytes("blocks")
        blocks = stored.view(-1, weight_format.block_sizes()[1])
        for offset, size in _BLOCK_SCALES[weight_format.type_name].items():
            blocks[:, offset : offset + 2] = near(size, (len(blocks), 1)).half().view(torch.uint8)
        tensors = {"blocks": stored}
    elif isinstance(weight_format, Int8Format):
        tensors = {
            "values": random_bytes("values").view(torch.int8),
            "scale": near(7e-4, (outputs,)),
        }
    elif isinstance(weight_format, Fp8Format):
        values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors = {"values": values, "scale": near(5e-4, layout["scale"].shape)}
    else:
        tensors = {
            "codes": random_bytes("codes"),
            "group_scale": near(100, layout["group_scale"].shape).to(torch.float8_e4m3fn),
            "scale": near(2e-4, (outputs,)),
        }
    return QuantizedWeight(weight_format, (outputs, inputs), tensors)


def draw_linear(
    draw: Draw, large: bool, weight_format: WeightFormat | None = None, repacks: bool = False
) -> Linear:
    """Draws a call whose weights have this format, and are perhaps repacked by the platform."""
    samples = draw.pick(1, 2)
    rows = samples * (draw.pick(25, 131) if large else draw.pick(1, 1, 2, 3, 5, 8))
    if weight_format is None:
        inputs, outputs = draw.pick(7, 64, 203, 1536), draw.pick(1, 37, 96)
    else:
        inputs, outputs = draw.pick(256, 768, 1280), draw.pick(37, 48, 96, 160)
    weight_dtype = None
    for dtype, feature in NARROW_WEIGHT_FEATURES.items():
        if draw.dtype == torch.float32 and draw.maybe(feature):
            weight_dtype = dtype

    def projection(weight_format: WeightFormat | None) -> Projection:
        bias = draw.pick(None, draw.tensor(outputs))
        if weight_format is None:
            return Projection(draw.tensor(outputs, inputs, dtype=weight_dtype, gain=0.1), bias)
        weight = random_weight(weight_format, outputs, inputs).to(draw.device)
        return Projection(draw.platform.repack(weight) if repacks else weight, bias)

    def by_sample(width: int) -> Tensor:
        return draw.tensor(draw.pick(1, samples), width)

    weight, bias = projection(weight_format)
    call = Linear(input=draw.tensor(rows, inputs), weight=weight, bias=bias)
    activations = [name for name in _ACTIVATIONS if name in draw.limits.features]
    call.activation = draw.pick(None, *activations)
    if call.activation == "swiglu":
        call.stacked = [projection(weight_format)]
    elif draw.maybe("stacked"):
        last_format = weight_format
        if weight_format is not None and draw.maybe("mixed_formats"):
            last_format = draw.pick(*FORMATS)
        call.stacked = [projection(weight_format), projection(last_format)]
    is_centered = draw.maybe("layer_norm")
    if is_centered or draw.maybe("rms_norm"):
        scale, shift = (draw.pick(None, by_sample(inputs)) for _ in range(2))
        call.norm = InputNorm(epsilon=1e-2, centered=is_centered, scale=scale, shift=shift)
    if draw.maybe("gate"):
        call.gate = by_sample(call.output_features)
    call.residual = draw.pick(None, draw.tensor(rows, call.output_features))
    return call
