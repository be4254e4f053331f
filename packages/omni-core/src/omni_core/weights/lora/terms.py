"""Defines the matrices that adapters add to weights, kept as the factors that they are made of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Indices = Tensor | slice


class LoraTerm(NamedTuple):
    """A LoraTerm is the matrix `gain * up @ down`, or `gain * up` where there is no `down`."""

    gain: float
    up: Tensor
    down: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return self.up.nbytes + (0 if self.down is None else self.down.nbytes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that it was made for."""
        return tuple(self.up.shape) if self.down is None else (len(self.up), *self.down.shape[1:])

    def take(self, indices: Indices, dim: int) -> "LoraTerm":
        """Returns some of its rows (`dim` 0) or columns."""
        if dim == 0:
            return self._replace(up=self.up[indices])
        if self.down is None:
            return self._replace(up=self.up[:, indices])
        return self._replace(down=self.down[:, indices])

    def times(self, gains: Tensor, dim: int) -> "LoraTerm":
        """Returns it with each row (`dim` 0) or column multiplied by its gain."""
        if dim == 1 and self.down is not None:
            return self._replace(down=self.down.float() * gains)
        return self._replace(up=self.up.float() * (gains[:, None] if dim == 0 else gains))

    def to(self, device: torch.device | str) -> "LoraTerm":
        """Returns the same term, with its tensors on the device."""
        down = None if self.down is None else self.down.to(device)
        return LoraTerm(self.gain, self.up.to(device), down)

    def matrix(self, rows: Indices) -> Tensor:
        """Returns some of its rows, multiplied out in float32."""
        up = self.up[rows].float() * self.gain
        if self.down is None:
            return up
        # Autocast would round an ordinary product, but leaves in-place operators alone.
        return up.new_zeros(len(up), self.down.shape[1]).addmm_(up, self.down.float())


class ProductTerm(NamedTuple):
    """A ProductTerm is the Hadamard (LoHa) or Kronecker (LoKr) product of two matrices.

    It is multiplied out only a few rows at a time, since a whole model's would be as large as the
    model. So it notes which rows and columns of the product it stands for, and their gains.
    """

    gain: float
    first: LoraTerm
    second: LoraTerm
    is_kronecker: bool
    rows: Tensor
    columns: Tensor
    row_gains: Tensor
    column_gains: Tensor

    @classmethod
    def of(
        cls, gain: float, first: LoraTerm, second: LoraTerm, is_kronecker: bool
    ) -> "ProductTerm":
        """Returns the whole product of two terms that are made of matrices."""
        rows, columns = second.shape
        if is_kronecker:
            rows, columns = rows * first.shape[0], columns * first.shape[1]
        indices = torch.arange(rows), torch.arange(columns)
        gains = torch.ones(rows, dtype=torch.float32), torch.ones(columns, dtype=torch.float32)
        return cls(gain, first, second, is_kronecker, *indices, *gains)

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return sum(part.nbytes for part in self if isinstance(part, Tensor | LoraTerm))

    @property
    def shape(self) -> tuple[int, ...]:
        """Its rows and columns. A convolution's kernel is flattened into the columns."""
        return len(self.rows), len(self.columns)

    def take(self, indices: Indices, dim: int) -> "ProductTerm":
        """Returns some of its rows (`dim` 0) or columns."""
        if dim == 0:
            return self._replace(rows=self.rows[indices], row_gains=self.row_gains[indices])
        return self._replace(columns=self.columns[indices], column_gains=self.column_gains[indices])

    def times(self, gains: Tensor, dim: int) -> "ProductTerm":
        """Returns it with each row (`dim` 0) or column multiplied by its gain."""
        if dim == 0:
            return self._replace(row_gains=self.row_gains * gains)
        return self._replace(column_gains=self.column_gains * gains)

    def to(self, device: torch.device | str) -> "ProductTerm":
        """Returns the same term, with its tensors on the device."""
        parts: list[Any] = [x.to(device) if isinstance(x, Tensor | LoraTerm) else x for x in self]
        return ProductTerm(*parts)

    def matrix(self, rows: Indices) -> Tensor:
        """Returns some of its rows, multiplied out in float32."""
        indices = self.rows[rows]
        if self.is_kronecker:
            block_rows = self.second.shape[0]
            outer = self.first.matrix(indices // block_rows)
            inner = self.second.matrix(indices % block_rows)
            product = (outer[:, :, None] * inner[:, None, :]).flatten(1)
        else:
            product = self.first.matrix(indices).mul_(self.second.matrix(indices))
        product = product.index_select(1, self.columns)
        return product.mul_(self.gain * self.row_gains[rows, None]).mul_(self.column_gains)


Term = LoraTerm | ProductTerm


class Magnitude(NamedTuple):
    """A Magnitude is DoRA's part of an adapter: the norms that the adapted weight must have."""

    norms: Tensor
    dim: int
    """0 if there is a norm for each output, and 1 if there is one for each input."""
    blends: bool
    """Whether a scale blends the base weight with the adapted one, as in ComfyUI. Otherwise it
    multiplies the term before the norms are set, as in PEFT."""
