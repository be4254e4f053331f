"""Packs the inputs of a decoder's step into one table, which reaches the device in one copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_core.api import PagedBatch

# Each part of a table starts at a multiple of 16 bytes, or Triton would compile for each offset.
_ALIGNMENT = 4


class SequenceChunk(NamedTuple):
    """Holds the tokens of one sequence that a step computes: a chunk of prefill, or one token."""

    tokens: Sequence[int]
    position: int
    """The position of the first of them in the sequence."""
    blocks: Sequence[int]
    """The sequence's blocks in the KV cache."""
    is_last: bool
    """Whether they end the sequence so far, so that the last one's logits are wanted."""


@dataclass
class DecoderStep:
    """Holds the inputs of one forward pass, with all sequences' new tokens packed in one row."""

    pieces: Sequence[SequenceChunk]
    tokens: Tensor
    positions: Tensor
    """Each token's position in its sequence."""
    sequences: Tensor
    """Each token's row of the block table."""
    logit_indices: Tensor
    """The indices of the tokens whose logits are wanted."""
    batch: PagedBatch
    embeddings: Tensor | None = None
    """Used in place of the tokens' embeddings. This field and the next two are for a `Backbone`."""
    rope: Tensor | None = None
    """The positions for multimodal RoPE, as [3, 1, tokens]."""
    deepstack: tuple[Tensor, Sequence[Tensor]] | None = None
    """A mask of tokens, and what is added to them after each of the first layers."""

    @property
    def longest(self) -> int:
        """The length that the longest sequence has after this step."""
        return max(self.batch.host_lengths)

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one new token, whose logits are wanted."""
        return len(self.logit_indices) == len(self.tokens) and not self.deepstack


class StepTable:
    """A StepTable holds all the integers of a step, in one array on the host."""

    def __init__(self, pieces: Sequence[SequenceChunk], block_tokens: int, width: int) -> None:
        """Packs the pieces, with a block table that has `width` blocks for each sequence."""
        self._pieces = pieces
        self._offsets = [0, *accumulate(len(piece.tokens) for piece in pieces)]
        self._lengths = [piece.position + len(piece.tokens) for piece in pieces]
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        slots: list[int] = []
        logit_indices = []
        for sequence, (piece, length) in enumerate(zip(pieces, self._lengths, strict=True)):
            tokens += piece.tokens
            positions += range(piece.position, length)
            sequences += [sequence] * len(piece.tokens)
            slots += slots_of(piece.blocks, piece.position, length, block_tokens)
            if piece.is_last:
                logit_indices.append(len(tokens) - 1)

        packed: list[int] = []
        self._parts = []
        parts = (tokens, positions, sequences, slots, logit_indices, self._offsets, self._lengths)
        for part in parts:
            self._parts.append(slice(len(packed), len(packed) + len(part)))
            packed += part
            packed += [0] * (-len(packed) % _ALIGNMENT)
        self._blocks_start = len(packed)
        array = np.zeros(len(packed) + len(pieces) * width, np.int32)
        array[: len(packed)] = packed
        block_table = array[len(packed) :].reshape(len(pieces), width)
        for row, piece, length in zip(block_table, pieces, self._lengths, strict=True):
            used = math.ceil(length / block_tokens)
            row[:used] = piece.blocks[:used]
        self.tensor = torch.from_numpy(array)

    def step_in(self, copy: Tensor) -> DecoderStep:
        """Returns the step, whose tensors are views of a copy of this table on the device."""
        tokens, positions, sequences, slots, logit_indices, offsets, lengths = (
            copy[part] for part in self._parts
        )
        batch = PagedBatch(
            blocks=copy[self._blocks_start :].view(len(self._pieces), -1),
            offsets=offsets,
            lengths=lengths,
            slots=slots,
            host_offsets=self._offsets,
            host_lengths=self._lengths,
        )
        return DecoderStep(self._pieces, tokens, positions, sequences, logit_indices, batch)


def slots_of(blocks: Sequence[int], start: int, stop: int, block_tokens: int) -> list[int]:
    """Returns the places in the KV cache of a sequence's positions from `start` up to `stop`."""
    return [
        blocks[position // block_tokens] * block_tokens + position % block_tokens
        for position in range(start, stop)
    ]


def table_width(pieces: Sequence[SequenceChunk], block_tokens: int) -> int:
    """Returns a width for the block table. It is a power of two, so that kernels see few shapes."""
    longest = max(piece.position + len(piece.tokens) for piece in pieces)
    return 1 << (math.ceil(longest / block_tokens) - 1).bit_length()
