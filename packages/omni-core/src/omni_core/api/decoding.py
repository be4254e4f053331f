"""The attention of a text model's step. Autocast has no effect on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class CacheLayout:
    """A CacheLayout says how a paged KV cache lies in memory. A kernel declares the one it takes.

    By default keys are [blocks, key heads, dim, block_tokens], and values are
    [blocks, key heads, block_tokens, dim].
    """

    block_tokens: int = 16
    tokens_first: bool = False
    """Keys and values are both [blocks, block_tokens, key heads, dim]."""

    def shapes(self, blocks: int, key_heads: int, dim: int) -> tuple[torch.Size, torch.Size]:
        """Returns the shapes of the key cache and of the value cache."""
        if self.tokens_first:
            shape = torch.Size((blocks, self.block_tokens, key_heads, dim))
            return shape, shape
        return (
            torch.Size((blocks, key_heads, dim, self.block_tokens)),
            torch.Size((blocks, key_heads, self.block_tokens, dim)),
        )

    def by_token(self, key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Returns views of both caches as [blocks, block_tokens, key heads, dim]."""
        if self.tokens_first:
            return key_cache, value_cache
        return key_cache.permute(0, 3, 1, 2), value_cache.transpose(1, 2)


@dataclass(slots=True, kw_only=True)
class PagedBatch:
    """A PagedBatch describes a step by sequence, in the order in which their tokens come.

    It is made once for all layers, so that no kernel has to wait for the device to learn a length.
    Its tensors are contiguous int32.

    A decode step, in which each sequence has one token, may be captured as a graph. Each replay
    has other values in these tensors, while `host_lengths` keeps those of the capture. So a kernel
    must size such a step by the width of `blocks`, or else declare that it is not `capturable`.
    """

    blocks: Tensor
    """The block table, [sequences, blocks]. Entries past a sequence's end name some valid block."""
    offsets: Tensor
    """[sequences + 1]. Sequence s has the tokens from `offsets[s]` up to `offsets[s + 1]`."""
    lengths: Tensor
    """[sequences]. How many keys each has, counting those of this step."""
    slots: Tensor
    """[tokens]. Where each new key goes: its block times `block_tokens`, plus its place in it."""
    host_offsets: Sequence[int]
    host_lengths: Sequence[int]
    shared: dict[object, Any] = field(default_factory=dict)
    """Where a kernel may keep what it derives from this batch, for the step's later layers."""

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has exactly one new token."""
        return self.host_offsets[-1] == len(self.host_lengths)

    def tail_slots(self, block_tokens: int) -> Tensor:
        """Returns the slots from each sequence's last token to the end of its block, as int64.

        A kernel that multiplies whole blocks must clear them before it writes the new values, since
        a weight of zero would not cancel a NaN that an earlier request left there.
        """

        def find() -> Tensor:
            last = self.slots[self.offsets[1:] - 1, None].long()
            block_ends = last - last % block_tokens + (block_tokens - 1)
            following = last + torch.arange(block_tokens, device=last.device)
            return torch.minimum(following, block_ends).flatten()

        return self.once("tail_slots", find)

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Returns what `make` gives, which is kept in `shared` under a key of the kernel's own."""
        if key not in self.shared:
            self.shared[key] = make()
        value: T = self.shared[key]
        return value


@dataclass(slots=True, kw_only=True)
class PagedAttention:
    """A PagedAttention writes each token's key and value to the KV cache, and then attends.

    Each query sees its sequence's positions up to its own. Other slots may hold anything. Sequences
    may share blocks, so every key must be written before any query attends. The rest of a
    sequence's last block is nobody's, and a kernel may overwrite it.

    A problem's shape is that of `input`. Features: "window", "softcap" and "read_only". The caches
    and tables are contiguous, and the tables are int32.

    A "read_only" call is cross-attention to keys that are in the cache already. Its `key` and
    `value` have no tokens, each of its sequences has one query, and the rest of each last block
    holds zeros. The kernel writes nothing. With "float16_cache" too, the input is float32, and the
    caches are float16, which is widened exactly as it is read.
    """

    operator: ClassVar[str] = "paged_attention"
    BLOCK: ClassVar[int] = CacheLayout.block_tokens
    """The number of tokens in a block of the default layout."""
    input: Tensor
    """The queries, [tokens, heads, dim]."""
    key: Tensor
    """[tokens, key heads, dim], as is `value`."""
    value: Tensor
    key_cache: Tensor
    """Laid out as `layout` says, as is `value_cache`."""
    value_cache: Tensor
    blocks: Tensor
    """Position p of sequence s is in block `blocks[s, p // layout.block_tokens]`."""
    sequences: Tensor
    """[tokens], as is `positions`. A sequence's tokens are adjacent, at successive positions."""
    positions: Tensor
    scale: float
    window: int | None = None
    """A query sees no more than this many keys."""
    softcap: float | None = None
    """Scores become softcap * tanh(scores / softcap)."""
    layout: CacheLayout = CacheLayout()
    """For a kernel this is always the `cache_layout` of its limits."""
    batch: PagedBatch | None = None
    """What `by_sequence` returns. A caller that knows it on the host spares the device a wait."""

    @property
    def read_only(self) -> bool:
        """Whether it brings no keys to write."""
        return self.key.shape[0] == 0

    def by_sequence(self) -> PagedBatch:
        """Returns the same step, described by sequence."""
        if self.batch is None:
            self.batch = self._read_batch()
        return self.batch

    def _read_batch(self) -> PagedBatch:
        block_tokens = self.layout.block_tokens
        rows, counts = self.sequences.cpu().unique_consecutive(return_counts=True)
        offsets = [0, *accumulate(counts.tolist())]
        positions = self.positions.tolist()
        lengths = [positions[stop - 1] + 1 for stop in offsets[1:]]
        blocks = self.blocks[self.sequences.long(), self.positions.long() // block_tokens]
        return PagedBatch(
            blocks=self.blocks[rows.long().to(self.blocks.device)],
            offsets=self.blocks.new_tensor(offsets),
            lengths=self.blocks.new_tensor(lengths),
            slots=blocks * block_tokens + self.positions % block_tokens,
            host_offsets=offsets,
            host_lengths=lengths,
        )


@dataclass(frozen=True, kw_only=True)
class DecodingSizes:
    """DecodingSizes are what the embedded text engine uses where a stage's keys say nothing."""

    max_num_seqs: int
    max_num_batched_tokens: int
    """The tokens of one step, and so the longest chunk of a prefill."""
    cache_bytes: int | None
    """The KV cache's usual size. With None, it is what a full batch needs.

    Either is cut to what is left of its stage's share, or without one to half of the free memory.
    """
    graph_batch_sizes: Sequence[int]
    """In rising order. A decode step is padded to the next of these, and replayed as a graph."""
