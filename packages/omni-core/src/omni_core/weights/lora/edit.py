"""What a stack of adapters adds to one parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 2**20  # Elements that are widened to float32 at a time.


class Term(NamedTuple):
    """The matrix `gain * up @ down`, or `gain * up` where there is no `down`."""

    gain: float
    up: Tensor
    down: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Edit:
    """`up @ down + dense` in float32, with a row for each row of the parameter."""

    up: Tensor | None
    down: Tensor | None
    dense: Tensor | None

    @classmethod
    def stack(cls, terms: Sequence[Term]) -> "Edit":
        ups = [term.up.float() * term.gain for term in terms if term.down is not None]
        downs = [term.down.float() for term in terms if term.down is not None]
        whole = [term.up.float() * term.gain for term in terms if term.down is None]
        dense = sum(whole[1:], whole[0]) if whole else None
        return cls(torch.cat(ups, 1), torch.cat(downs), dense) if ups else cls(None, None, dense)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.up, self.down, self.dense) if part is not None)

    def to(self, device: torch.device | str) -> "Edit":
        parts = (self.up, self.down, self.dense)
        return Edit(*(None if part is None else part.to(device) for part in parts))

    def apply(self, weight: Tensor) -> None:
        edit, weight = self.to(weight.device), torch.atleast_1d(weight.detach())
        wide = torch.float64 if weight.dtype == torch.float64 else torch.float32
        if weight.dtype == wide and weight.is_contiguous():
            edit._add(weight, slice(None))
            return
        step = min(len(weight), max(1, CHUNK // weight.shape[1:].numel()))
        buffer = weight.new_empty((step, *weight.shape[1:]), dtype=wide)
        for start in range(0, len(weight), step):
            rows = weight[start : start + step]
            widened = buffer[: len(rows)].copy_(rows)
            edit._add(widened, slice(start, start + step))
            rows.copy_(widened)

    def _add(self, target: Tensor, rows: slice) -> None:
        # Autocast leaves in-place operators alone.
        matrix = target.view(len(target), -1)
        if self.up is not None and self.down is not None:
            matrix.addmm_(self.up[rows].to(matrix.dtype), self.down.to(matrix.dtype))
        if self.dense is not None:
            matrix.add_(self.dense[rows])
