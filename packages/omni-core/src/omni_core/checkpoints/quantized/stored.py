"""Describes a tensor in a file, so that a model can be checked before any value is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omni_core.api import QuantizedWeight, WeightFormat


@dataclass(frozen=True)
class StoredTensor:
    """A StoredTensor is a plain tensor or a quantized matrix that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor | QuantizedWeight]
    """Returns it, as a view of the file where the layout allows."""
    format: WeightFormat | None = None
    """The format of a quantized matrix. It is None for a plain tensor."""

    def values(self) -> Tensor:
        """Reads it as a plain tensor, which expands a quantized matrix."""
        stored = self.read()
        return stored if isinstance(stored, Tensor) else stored.dequantize()

    def rows(self, rows: slice | Tensor) -> "StoredTensor":
        """Returns a range of its rows, which stays a view, or the rows at these indices."""
        count = len(range(self.shape[0])[rows]) if isinstance(rows, slice) else len(rows)

        def read() -> Tensor | QuantizedWeight:
            whole = self.read()
            if isinstance(whole, Tensor):
                return whole[rows]
            tensors = {name: _rows_of(tensor, rows) for name, tensor in whole.tensors.items()}
            return QuantizedWeight(whole.format, (count, whole.shape[1]), tensors)

        return replace(self, shape=(count, *self.shape[1:]), read=read)

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        """Returns its values in another shape, as a plain tensor."""
        return StoredTensor(shape, lambda: self.values().reshape(shape))


def _rows_of(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    if tensor.itemsize == 1:  # Not every version of torch can index FP8.
        return tensor.view(torch.uint8)[rows].view(tensor.dtype)
    return tensor[rows]
