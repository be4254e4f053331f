"""Sums what a stack of LoRAs adds to one parameter, and adds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# How many elements are widened to float32 at a time. A CPU wants them to stay in its cache, and an
# accelerator wants few launches.
CHUNK = 2**20
_DEVICE_CHUNK = 2**26
_HALF_DTYPES = (torch.float16, torch.bfloat16)


class LoraTerm(NamedTuple):
    """A Term is the matrix `gain * up @ down`, or `gain * up` where there is no `down`."""

    gain: float
    up: Tensor
    down: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return self.up.nbytes + (0 if self.down is None else self.down.nbytes)


@dataclass(frozen=True, eq=False)
class LoraEdit:
    """An Edit is the matrix `up @ down + dense` in float32, with a row for each of a weight's."""

    up: Tensor | None
    down: Tensor | None
    dense: Tensor | None

    @classmethod
    def stack(cls, terms: Sequence[LoraTerm]) -> "LoraEdit":
        """Returns the sum of some terms. Low-rank ones are joined along their rank."""
        ups, downs = [], []
        dense = None
        for term in terms:
            scaled = term.up.float() * term.gain
            if term.down is None:
                dense = scaled if dense is None else dense + scaled
            else:
                ups.append(scaled)
                downs.append(term.down.float())
        if not ups:
            return cls(None, None, dense)
        return cls(torch.cat(ups, dim=1), torch.cat(downs), dense)

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        tensors = (self.up, self.down, self.dense)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def device(self) -> torch.device:
        """The device that holds its tensors."""
        return next(tensor.device for tensor in (self.up, self.dense) if tensor is not None)

    def to(self, device: torch.device | str) -> "LoraEdit":
        """Returns the same edit, with its tensors on the device."""
        tensors = (self.up, self.down, self.dense)
        return LoraEdit(*(None if tensor is None else tensor.to(device) for tensor in tensors))

    def apply(self, weight: Tensor) -> None:
        """Adds it to a weight in place. The sum is made in float32 or better, and rounded once."""
        edit = self.to(weight.device)
        weight = torch.atleast_1d(weight.detach())
        wide_dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
        # An accelerator's half-precision product adds up in float32. So with only the factors
        # rounded, an offloaded weight is fused at each load in one pass, and with no wide copy.
        is_one_product = not weight.is_cpu and weight.dtype in _HALF_DTYPES and self.dense is None
        if (weight.dtype == wide_dtype or is_one_product) and weight.is_contiguous():
            edit._add(weight, slice(None))
            return
        elements = CHUNK if weight.is_cpu else _DEVICE_CHUNK
        rows_at_once = min(len(weight), max(1, elements // weight.shape[1:].numel()))
        buffer = weight.new_empty((rows_at_once, *weight.shape[1:]), dtype=wide_dtype)
        for start in range(0, len(weight), rows_at_once):
            rows = slice(start, start + rows_at_once)
            chunk = weight[rows]
            widened = buffer[: len(chunk)].copy_(chunk)
            edit._add(widened, rows)
            chunk.copy_(widened)

    def _add(self, target: Tensor, rows: slice) -> None:
        # Autocast leaves in-place operators alone.
        matrix = target.view(len(target), -1)
        if self.up is not None and self.down is not None:
            matrix.addmm_(self.up[rows].to(matrix.dtype), self.down.to(matrix.dtype))
        if self.dense is not None:
            matrix.add_(self.dense[rows])
