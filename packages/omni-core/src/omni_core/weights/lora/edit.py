"""Sums what a stack of LoRAs does to one parameter, and does it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.weights.lora.terms import ProductTerm, Term

# How many elements are widened to float32 at a time. A CPU wants them to stay in its cache, and an
# accelerator wants few launches.
CHUNK = 2**20
_DEVICE_CHUNK = 2**26
_HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class LoraEdit:
    """A LoraEdit adds `up @ down + dense` and its products to a weight, taken as a matrix.

    For DoRA, it first multiplies the weight's rows and columns by its gains. It is in float32.
    """

    up: Tensor | None
    down: Tensor | None
    dense: Tensor | None
    products: tuple[ProductTerm, ...] = ()
    row_gains: Tensor | None = None
    column_gains: Tensor | None = None

    @classmethod
    def stack(cls, terms: Sequence[Term]) -> "LoraEdit":
        """Returns the sum of some terms. Low-rank ones are joined along their rank."""
        return cls(None, None, None).plus(terms)

    def plus(self, terms: Sequence[Term]) -> "LoraEdit":
        """Returns the edit that also adds these terms."""
        ups = [] if self.up is None else [self.up]
        downs = [] if self.down is None else [self.down]
        dense, products = self.dense, list(self.products)
        for term in terms:
            if isinstance(term, ProductTerm):
                products.append(term)
                continue
            scaled = term.up.float() * term.gain
            if term.down is None:
                dense = scaled if dense is None else dense + scaled
            else:
                ups.append(scaled)
                downs.append(term.down.float())
        up, down = (torch.cat(ups, dim=1), torch.cat(downs)) if ups else (None, None)
        return replace(self, up=up, down=down, dense=dense, products=tuple(products))

    def times(self, gains: Tensor, dim: int) -> "LoraEdit":
        """Returns the edit whose result has each row (`dim` 0) or column multiplied by its gain."""
        products = tuple(term.times(gains, dim) for term in self.products)
        factor = gains[:, None] if dim == 0 else gains
        edit = replace(self, dense=_times(self.dense, factor), products=products)
        if dim == 0:
            row_gains = gains if self.row_gains is None else self.row_gains * gains
            return replace(edit, up=_times(self.up, factor), row_gains=row_gains)
        column_gains = gains if self.column_gains is None else self.column_gains * gains
        return replace(edit, down=_times(self.down, factor), column_gains=column_gains)

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return sum(x.nbytes for x in self._tensors) + sum(x.nbytes for x in self.products)

    @property
    def device(self) -> torch.device:
        """The device that holds its tensors."""
        return self.products[0].rows.device if self.products else self._tensors[0].device

    @property
    def rescales(self) -> bool:
        """Whether it multiplies the weight, as DoRA does, and does not only add to it."""
        return self.row_gains is not None or self.column_gains is not None

    def to(self, device: torch.device | str) -> "LoraEdit":
        """Returns the same edit, with its tensors on the device."""
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, products=tuple(term.to(device) for term in self.products), **moved)

    def apply(self, weight: Tensor) -> None:
        """Changes a weight in place. The result is made in float32 or better, and rounded once."""
        edit = self.to(weight.device)
        weight = torch.atleast_1d(weight.detach())
        wide_dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
        # An accelerator's half-precision product adds up in float32. So with only the factors
        # rounded, an offloaded weight is fused at each load in one pass, and with no wide copy.
        is_low_rank = self.dense is None and not self.rescales
        is_one_product = not weight.is_cpu and weight.dtype in _HALF_DTYPES and is_low_rank
        needs_no_buffer = (weight.dtype == wide_dtype or is_one_product) and not self.products
        if needs_no_buffer and weight.is_contiguous():
            edit._change(weight, slice(None))
            return
        elements = CHUNK if weight.is_cpu else _DEVICE_CHUNK
        rows_at_once = min(len(weight), max(1, elements // weight.shape[1:].numel()))
        buffer = weight.new_empty((rows_at_once, *weight.shape[1:]), dtype=wide_dtype)
        for start in range(0, len(weight), rows_at_once):
            rows = slice(start, start + rows_at_once)
            chunk = weight[rows]
            widened = buffer[: len(chunk)].copy_(chunk)
            edit._change(widened, rows)
            chunk.copy_(widened)

    def added_output(self, input: Tensor) -> Tensor:
        """Returns what it adds to a linear layer's output, for a weight that cannot be changed.

        The layer must apply the gains to its own product.
        """
        outputs = []
        if self.up is not None and self.down is not None:
            low_rank = functional.linear(input, self.down.to(input))
            outputs.append(functional.linear(low_rank, self.up.to(input)))
        if self.dense is not None:
            outputs.append(functional.linear(input, self.dense.to(input)))
        for term in self.products:
            outputs.append(functional.linear(input, term.matrix(slice(None)).to(input)))
        return sum(outputs[1:], start=outputs[0])

    @property
    def _tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def _change(self, target: Tensor, rows: slice) -> None:
        # Autocast leaves in-place operators alone.
        matrix = target.view(len(target), -1)
        if self.row_gains is not None:
            matrix.mul_(self.row_gains[rows, None])
        if self.column_gains is not None:
            matrix.mul_(self.column_gains)
        if self.up is not None and self.down is not None:
            matrix.addmm_(self.up[rows].to(matrix.dtype), self.down.to(matrix.dtype))
        if self.dense is not None:
            matrix.add_(self.dense[rows])
        for term in self.products:
            matrix.add_(term.matrix(rows))


def _times(tensor: Tensor | None, factor: Tensor) -> Tensor | None:
    return None if tensor is None else tensor * factor
