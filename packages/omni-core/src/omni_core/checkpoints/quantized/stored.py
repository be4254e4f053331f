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
    dtype: torch.dtype | None = None
    """The dtype of a plain tensor, if it is read just as the file has it."""

    @classmethod
    def of(cls, tensor: Tensor) -> "StoredTensor":
        """Returns the description of a tensor that is at hand."""
        return cls(tuple(tensor.shape), lambda: tensor, dtype=tensor.dtype)

    def values(self) -> Tensor:
        """Reads it as a plain tensor, which expands a quantized matrix."""
        stored = self.read()
        return stored if isinstance(stored, Tensor) else stored.dequantize()

    def rows(self, rows: slice | Tensor) -> "StoredTensor":
        """Returns a range of its rows, which stays a view, or the rows at these indices."""
        if isinstance(rows, slice) and rows == slice(0, self.shape[0]):
            return self
        count = len(range(self.shape[0])[rows]) if isinstance(rows, slice) else len(rows)

        def read() -> Tensor | QuantizedWeight:
            whole = self.read()
            if isinstance(whole, Tensor):
                return _rows_of(whole, rows)
            tensors = {name: _rows_of(tensor, rows) for name, tensor in whole.tensors.items()}
            return QuantizedWeight(whole.format, (count, whole.shape[1]), tensors)

        return replace(self, shape=(count, *self.shape[1:]), read=read)

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        """Returns its values in another shape, as a plain tensor."""
        return StoredTensor(shape, lambda: self.values().reshape(shape))


def _rows_of(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    # Not every version of torch can index FP8.
    indexable = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    chosen = indexable[rows].view(tensor.dtype)
    # A view of what was computed, and not mapped, would keep all its other rows in memory.
    is_computed = tensor.untyped_storage().resizable()
    return chosen.clone() if is_computed and isinstance(rows, slice) else chosen
