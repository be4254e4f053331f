"""Places tiles on a picture, and weighs them where they overlap."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_core.mesh.rank_group import RankGroup

Span = tuple[int, int]
"""A half-open range along one side."""


def spans(length: int, tile: int, overlap: int) -> list[Span]:
    """Returns the fewest tiles of at most `tile` that cover a side, as equal as they can be."""
    if length <= tile:
        return [(0, length)]
    count = math.ceil((length - overlap) / (tile - overlap))
    starts = [index * (length - overlap) // count for index in range(count + 1)]
    return [(starts[index], starts[index + 1] + overlap) for index in range(count)]


def blend_weights(tiles: Sequence[Span]) -> list[Tensor]:
    """Returns each tile's weights along a side. They ramp over each overlap, and sum to one."""
    total = torch.zeros(tiles[-1][1], dtype=torch.float64, device="cpu")
    ramps = []
    for index, (start, end) in enumerate(tiles):
        position = torch.arange(0.5, end - start, dtype=torch.float64, device="cpu")
        overlap_before = tiles[index - 1][1] - start if index > 0 else 0
        overlap_after = end - tiles[index + 1][0] if index + 1 < len(tiles) else 0
        # With no overlap the quotient is infinite, so the weight is one.
        rise = (position / overlap_before).clamp(max=1)
        fall = (position.flip(0) / overlap_after).clamp(max=1)
        ramps.append(rise * fall)
        total[start:end] += ramps[-1]
    return [ramp / total[start:end] for ramp, (start, end) in zip(ramps, tiles, strict=True)]


def latents_of_first_rank(latents: Tensor, group: RankGroup) -> Tensor:
    """Returns the first rank's latents, on every rank.

    Ranks that each denoise alone can drift apart, and then their tiles would not meet.
    """
    if group.size == 1:
        return latents
    return group.broadcast(latents.clone(memory_format=torch.contiguous_format), 0)


class Blender:
    """Adds weighted tiles to a picture of zeros. At every pixel the weights sum to one."""

    def __init__(self, rows: Sequence[Span], columns: Sequence[Span]) -> None:
        self.rows = rows
        self.columns = columns
        self.size = rows[-1][1], columns[-1][1]
        """The picture's height and width."""
        self._row_weights = blend_weights(rows)
        self._column_weights = blend_weights(columns)

    def add(self, picture: Tensor, row: int, column: int, tile: Tensor) -> None:
        """Adds the tile that has this place in the grid to the picture, in place."""
        weight = (self._row_weights[row][:, None] * self._column_weights[column]).float()
        window = picture[..., slice(*self.rows[row]), slice(*self.columns[column])]
        window.addcmul_(tile.to(picture.device), weight.to(picture.device))
