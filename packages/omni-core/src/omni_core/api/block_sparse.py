"""Attention in which each block of queries sees only some blocks of keys."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor


class BlockSparseShape(NamedTuple):
    """A BlockSparseShape is the `Problem.shape` of a block-sparse attention call."""

    batch: int
    blocks: int
    block_size: int
    heads: int
    head_dim: int
    global_blocks: int
    choices: int


@dataclass(slots=True, kw_only=True)
class BlockSparseAttention:
    """A BlockSparseAttention call is softmax attention over the key blocks that a model chose.

    The sequence is a whole number of blocks of `block_size` slots. A block's tokens come first, and
    its other slots are padding, which may hold anything, even NaN. Padding is never a key, and its
    output is zero.

    The first `global_blocks` blocks see every block, and every block sees them. Each later block
    also sees those that `chosen` lists for it, which need not include itself.

    Autocast has no effect on it.
    """

    operator: ClassVar[str] = "block_sparse_attention"
    input: Tensor
    """The queries, as [batch, slots, heads, head size]. The keys, the values and the output have
    that shape too. The last dimension is dense, and the others may have any strides."""
    key: Tensor
    value: Tensor
    scale: float
    """Multiplies the scores, and is always positive."""
    block_size: int
    block_lengths: Tensor
    """[blocks] of int32, contiguous: how many tokens each block has, from 1 to `block_size`."""
    global_blocks: int
    chosen: Tensor
    """[batch, heads, blocks - global_blocks, choices] of int32, contiguous. A row has at least one
    choice. Its choices differ from each other, are not global blocks, and may be in any order."""

    @property
    def shape(self) -> BlockSparseShape:
        """The call's sizes."""
        batch, _, heads, head_dim = self.input.shape
        blocks, choices = len(self.block_lengths), self.chosen.shape[3]
        return BlockSparseShape(
            batch, blocks, self.block_size, heads, head_dim, self.global_blocks, choices
        )
