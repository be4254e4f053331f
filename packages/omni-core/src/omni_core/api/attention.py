"""The attention operator, as a kernel receives it.

Features:
    causal          the intervals are those of bottom-right causal attention
    intervals       they are anything else (spans, padding); declaring this covers "causal" too
    bool_mask       `mask` is boolean, and True keeps
    additive_mask   `mask` is added to the scores
    grouped_heads   there are fewer key heads; consecutive query heads share one
    value_dim       values and keys differ in size
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class AttentionShape(NamedTuple):
    """An AttentionShape gives the sizes of an attention call, for kernel selection."""

    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class KeyIntervals:
    """KeyIntervals say that query i of sample b sees keys [start[b, i], stop[b, i]).

    Both tensors are contiguous int32.
    """

    start: Tensor
    stop: Tensor


@dataclass(frozen=True, kw_only=True)
class Packing:
    """A Packing lays up to 512 sequences end to end in a batch of one.

    Each attends only within itself.
    """

    query_ends: tuple[int, ...]
    key_ends: tuple[int, ...]
    query_offsets: Tensor
    """A zero and then the ends, as int32 on the device. So is `key_offsets`."""
    key_offsets: Tensor
    longest_query: int
    longest_key: int


@dataclass(frozen=True, kw_only=True)
class Attention:
    """An Attention is one call to an attention kernel.

    Tensors are [batch, sequence, heads, dim], and none is empty. A row that sees no key gives
    zeros. Spans and padding arrive as intervals, and padded slots hold zeros.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    """Multiplies the scores, and is always positive."""
    intervals: KeyIntervals | None = None
    causal: bool = False
    """The intervals are exactly causal, so a kernel may use its own flag in their place."""
    mask: Tensor | None = None
    """Broadcasts to [batch, heads, queries, keys], and applies together with the intervals."""
    packing: Packing | None = None
    """Only for a kernel that declares `packed`."""
