"""GGUF weights as the kernels take them: as a file stores them, or with their rows interleaved."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from omni_core.api import GgufFormat, QuantizedWeight, TensorLayout, WeightFormat
from omni_cpu import _native, huge_pages

_TYPES = {
    name: getattr(_native.WeightType, name)
    for name in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
}


@dataclass(frozen=True)
class InterleavedFormat(WeightFormat):
    """Holds `panels`, each with the blocks of 32 rows side by side, as csrc/gguf_types.h says.

    The layout is the same for every instruction set, and within 3% of the stored size.
    """

    stored: GgufFormat

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def feature(self) -> str:
        return f"interleaved_{self.stored.feature}"

    def layout(self, outputs: int, inputs: int) -> dict[str, TensorLayout]:
        self.require_multiple(inputs, self.stored.block_sizes()[0])
        panels = math.ceil(outputs / _native.PANEL_OUTPUTS)
        panel_bytes = _native.panel_bytes(_TYPES[self.stored.type_name], inputs)
        return {"panels": TensorLayout(torch.uint8, (panels, panel_bytes))}

    def dequantize(self, weight: QuantizedWeight, rows: slice | Tensor) -> Tensor:
        outputs, inputs = weight.shape
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(outputs), device="cpu")
        indices = rows.to("cpu", torch.int64).contiguous()
        values = torch.empty(len(indices), inputs, dtype=torch.float32, device="cpu")
        if len(indices):
            matrix = _lent(weight.to("cpu"))  # Its model may have been moved.
            threads = torch.get_num_threads()
            _native.dequantize(threads, to_dlpack(values), matrix, to_dlpack(indices))
        return values.to(weight.device)


FEATURES = frozenset(
    weight_format.feature
    for stored in map(GgufFormat, _TYPES)
    for weight_format in (stored, InterleavedFormat(stored))
)
"""The features of the formats that the kernels read."""


def interleave(weight: QuantizedWeight) -> QuantizedWeight:
    """Returns the same matrix with its rows interleaved, or itself if it has another format."""
    stored = weight.format
    if not isinstance(stored, GgufFormat) or stored.type_name not in _TYPES:
        return weight
    if weight.device.type != "cpu":
        return weight
    interleaved = InterleavedFormat(stored)
    panels = huge_pages.empty_bytes(interleaved.layout(*weight.shape)["panels"].shape)
    _native.interleave(torch.get_num_threads(), to_dlpack(panels), _lent(weight))
    return QuantizedWeight(interleaved, weight.shape, {"panels": panels})


def _lent(weight: QuantizedWeight) -> "_native.Matrix":
    matrix = native_matrix(weight)
    return to_dlpack(matrix[0]), *matrix[1:]


def native_matrix(weight: QuantizedWeight) -> "_native.Matrix":
    """Describes a matrix as the native functions take it, but with a tensor for its memory."""
    weight_format = weight.format
    if isinstance(weight_format, InterleavedFormat):
        return weight.tensors["panels"], _TYPES[weight_format.stored.type_name], True, *weight.shape
    assert isinstance(weight_format, GgufFormat)
    return weight.tensors["blocks"], _TYPES[weight_format.type_name], False, *weight.shape
