"""Keeps a model's RoPE cosines and sines, since computing them shows in a small model's step."""

from typing import Any

import torch
from torch import Tensor

from omni_core.integrations.decoding.steps import DecoderStep

# The other types change every position's angle with the longest position that they are asked for.
_FIXED_TYPES = ("default", "linear", "llama3", "yarn")
_GROWTH = 1024


class RopeTables:
    """Looks up the tables of a step's positions, in rows that the model's own module computed."""

    def __init__(self, rotary_embedding: Any) -> None:
        self._rotary_embedding = rotary_embedding
        self._is_fixed = getattr(rotary_embedding, "rope_type", None) in _FIXED_TYPES
        self._table = torch.empty(2, 0, 0)
        """The cosines and then the sines, as [2, positions, channels]."""

    def __call__(self, x: Tensor, step: DecoderStep) -> tuple[Tensor, ...]:
        """Returns the cosines and the sines as [tokens, channels], in the dtype of `x`."""
        if step.rope is not None or not self._is_fixed:
            positions = step.positions[None] if step.rope is None else step.rope
            return tuple(table[0] for table in self._rotary_embedding(x, positions))
        while self._table.shape[1] < step.longest:
            self._grow(x)
        return self._table.index_select(1, step.positions).unbind()

    def _grow(self, x: Tensor) -> None:
        start = self._table.shape[1]
        positions = torch.arange(start, start + _GROWTH, device=x.device)
        rows = torch.cat(self._rotary_embedding(x, positions[None]))
        self._table = torch.cat([self._table, rows], dim=1) if start else rows
