"""Where tiles lie, and how much each counts where they overlap."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_core.mesh.rank_group import RankGroup

Span = tuple[int, int]
"""Half-open."""


def spans(length: int, tile: int, overlap: int) -> list[Span]:
    """The fewest tiles of at most `tile`, as equal as can be. The last ends at `length`."""
    if length <= tile:
        return [(0, length)]
    count = math.ceil((length - overlap) / (tile - overlap))
    starts = [index * (length - overlap) // count for index in range(count + 1)]
    return [(starts[index], starts[index + 1] + overlap) for index in range(count)]


def weights(line: Sequence[Span]) -> list[Tensor]:
    """For each tile, a ramp over each of its overlaps. They sum to one at every position."""
    total, ramps = torch.zeros(line[-1][1], dtype=torch.float64, device="cpu"), []
    for index, (start, end) in enumerate(line):
        position = torch.arange(0.5, end - start, dtype=torch.float64, device="cpu")
        rise = line[index - 1][1] - start if index else 0
        fall = end - line[index + 1][0] if index + 1 < len(line) else 0
        ramps.append((position / rise).clamp(max=1) * (position.flip(0) / fall).clamp(max=1))
        total[start:end] += ramps[-1]
    return [ramp / total[start:end] for ramp, (start, end) in zip(ramps, line, strict=True)]


def first_ranks(latents: Tensor, team: RankGroup) -> Tensor:
    """Ranks that each denoise alone can drift apart, and then their tiles would not meet."""
    if team.size == 1:
        return latents
    return team.broadcast(latents.clone(memory_format=torch.contiguous_format), 0)


class Blender:
    """Adds tiles to a picture of zeros. A row's weight times a column's sums to one too."""

    def __init__(self, rows: Sequence[Span], columns: Sequence[Span]) -> None:
        self.rows, self.columns = rows, columns
        self.size = rows[-1][1], columns[-1][1]
        self._weights = weights(rows), weights(columns)

    def add(self, picture: Tensor, row: int, column: int, tile: Tensor) -> None:
        weight = (self._weights[0][row][:, None] * self._weights[1][column]).float()
        window = picture[..., slice(*self.rows[row]), slice(*self.columns[column])]
        window.addcmul_(tile.to(picture.device), weight.to(picture.device))
