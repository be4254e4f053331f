"""The attention of a text model's step. Autocast has no effect on it."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor


@dataclass(slots=True, kw_only=True)
class PagedAttention:
    """A PagedAttention writes each token's key and value to the KV cache, and then attends.

    Each query sees its sequence's positions up to its own. Other slots may hold anything.

    A problem's shape is that of `input`. Features: "window" and "softcap". The caches and tables
    are contiguous, and the tables are int32.
    """

    operator: ClassVar[str] = "paged_attention"
    BLOCK: ClassVar[int] = 16
    input: Tensor
    """The queries, [tokens, heads, dim]."""
    key: Tensor
    """[tokens, key heads, dim], as is `value`."""
    value: Tensor
    key_cache: Tensor
    """[blocks, key heads, dim, BLOCK]"""
    value_cache: Tensor
    """[blocks, key heads, BLOCK, dim]"""
    blocks: Tensor
    """Position p of sequence s is in block `blocks[s, p // BLOCK]`."""
    sequences: Tensor
    """[tokens], as is `positions`. A sequence's tokens are adjacent, at successive positions."""
    positions: Tensor
    scale: float
    window: int | None = None
    """A query sees no more than this many keys."""
    softcap: float | None = None
    """Scores become softcap * tanh(scores / softcap)."""
