"""Divides MiniMax-H3's packed sequence into the tiles of video sparse attention (VSA).

The rows before the generated video are the prefix. Each of its segments is cut into runs of a
tile's length. The video is cut into boxes of neighbouring tokens, which are clipped at its edges.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from omni_core.api import OmniError

BOXES = {64: (4, 4, 4), 256: (4, 8, 8)}
"""By the number of tokens in a tile, its frames, height and width."""


@dataclass(frozen=True, kw_only=True)
class VsaLayout:
    """A VsaLayout maps the sequence's rows to slots, of which each tile has the same number."""

    tile_size: int
    prefix_tiles: int
    lengths: Tensor
    """How many rows each tile has. They take its first slots, and the others are padding."""
    slot_of_row: Tensor
    tile_of_row: Tensor
    row_of_slot: Tensor
    padding_slots: Tensor

    @classmethod
    def of(cls, segments: Sequence[int], grid: Sequence[int], tile_size: int) -> Self:
        """Returns the layout, on the host, of prefix segments of these lengths and a video grid."""
        pieces = []
        prefix_tiles = 0
        for length in segments:
            pieces.append(prefix_tiles + torch.arange(length) // tile_size)
            prefix_tiles += math.ceil(length / tile_size)
        box_of_token = torch.tensor(0)
        for length, side in zip(grid, BOXES[tile_size], strict=True):
            boxes = math.ceil(length / side)
            box_of_token = box_of_token[..., None] * boxes + torch.arange(length) // side
        tile_of_row = torch.cat([*pieces, prefix_tiles + box_of_token.flatten()])

        lengths = tile_of_row.bincount()
        is_filled = (torch.arange(tile_size) < lengths[:, None]).flatten()
        row_of_slot = torch.zeros(len(is_filled), dtype=torch.int64)
        rows_by_tile = tile_of_row.argsort(stable=True)
        row_of_slot[is_filled] = rows_by_tile
        slots = torch.arange(len(is_filled))
        return cls(
            tile_size=tile_size,
            prefix_tiles=prefix_tiles,
            lengths=lengths.int(),
            slot_of_row=slots[is_filled][rows_by_tile.argsort()],
            tile_of_row=tile_of_row,
            row_of_slot=row_of_slot,
            padding_slots=slots[~is_filled],
        )

    @classmethod
    def of_sequence(
        cls, position_ids: Tensor, text_indices: Tensor, audio_indices: Tensor, tile_size: int
    ) -> Self:
        """Returns the layout of text, keyframes, audio and video, from the denoiser's arguments."""
        audio_start = int(audio_indices[0])
        segments = (len(text_indices), audio_start - len(text_indices), len(audio_indices))
        video = position_ids[sum(segments) :].cpu()
        axes = [coordinates.unique() for coordinates in video.unbind(1)]
        if not torch.equal(torch.cartesian_prod(*axes), video):
            raise OmniError("VSA needs a sequence that ends with one video, in row-major order.")
        return cls.of(segments, [len(axis) for axis in axes], tile_size)

    @property
    def video_tiles(self) -> int:
        """How many tiles follow the prefix."""
        return len(self.lengths) - self.prefix_tiles

    def to(self, device: torch.device) -> Self:
        """Returns the same layout, with its tensors on the device."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items()})  # type: ignore[arg-type]

    def tiled(self, x: Tensor) -> Tensor:
        """Returns [batch, rows, ...] as [batch, slots, ...], with zeros for padding."""
        return x.index_select(1, self.row_of_slot).index_fill_(1, self.padding_slots, 0)

    def means(self, tiled: Tensor) -> Tensor:
        """Returns the mean of each tile's rows in float32, as [batch, heads, tiles, head size]."""
        dtype = torch.promote_types(tiled.dtype, torch.float32)
        sums: Tensor = tiled.unflatten(1, (-1, self.tile_size)).sum(2, dtype=dtype)
        return (sums / self.lengths[:, None, None]).transpose(1, 2).contiguous()
