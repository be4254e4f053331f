"""The weight format contract: how a quantized matrix is stored, and what values it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.plugin import InputError

# The reference expands this many weights at a time. A CPU wants them to stay in its cache, and an
# accelerator wants few launches.
_HOST_PIECE = 2**20
_DEVICE_PIECE = 2**24


class TensorLayout(NamedTuple):
    """The dtype and shape of one of the tensors that hold a quantized matrix."""

    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class WeightFormat:
    """A WeightFormat says which tensors hold a quantized matrix, and how to dequantize them.

    The reference kernel needs nothing else, so every backend runs every format. A kernel that reads
    a format natively lists its `feature` in `Limits.features`.
    """

    product_tolerance: ClassVar[float] = 0.03
    """The relative error that a kernel may add to a product, by rounding its input to 8 bits."""

    @property
    def name(self) -> str:
        """What users call it, such as "int8" or "q4_k"."""
        raise NotImplementedError

    @property
    def feature(self) -> str:
        """The feature of a `Linear` whose weight has this format."""
        return f"{self.name}_weight"

    def layout(self, outputs: int, inputs: int) -> dict[str, TensorLayout]:
        """Returns the tensors that hold such a matrix. It raises `InputError` if none can."""
        raise NotImplementedError

    def dequantize(self, weight: "QuantizedWeight", rows: slice | Tensor) -> Tensor:
        """Returns the values of some rows in float32. They are given as a range, or as indices."""
        raise NotImplementedError

    def require_multiple(self, inputs: int, group: int) -> None:
        """Refuses a matrix whose rows are not made of whole groups."""
        if inputs % group:
            raise InputError(
                f"A row of {self.name} weights is made of groups of {group}, so it cannot have "
                f"{inputs}."
            )


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A QuantizedWeight is the matrix of a linear layer or an embedding, in some format."""

    format: WeightFormat
    shape: tuple[int, int]
    """The output features and the input features."""
    tensors: Mapping[str, Tensor]
    """The tensors of `format.layout`. They are contiguous, and on one device."""

    @property
    def device(self) -> torch.device:
        """The device that holds its tensors."""
        return next(iter(self.tensors.values())).device

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """Returns the same matrix on a device."""
        tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return QuantizedWeight(self.format, self.shape, tensors)

    def dequantize(self, rows: slice | Tensor | None = None) -> Tensor:
        """Returns the values of all rows, of a range of them, or of those indices, in float32."""
        with torch.autocast(self.device.type, enabled=False):
            return self.format.dequantize(self, slice(None) if rows is None else rows)

    def multiply(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns input @ weight.T + bias, and expands only a piece of the matrix at a time."""
        outputs, inputs = self.shape
        step = max((_HOST_PIECE if input.is_cpu else _DEVICE_PIECE) // inputs, 1)
        pieces = []
        for start in range(0, outputs, step):
            rows = slice(start, min(start + step, outputs))
            values = self.dequantize(rows).to(input.dtype)
            pieces.append(functional.linear(input, values, None if bias is None else bias[rows]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
