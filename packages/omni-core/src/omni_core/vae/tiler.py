"""Runs any chain in tiles: encoders and decoders, of pictures and of video."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from omni_core.mesh.outcomes import dealt
from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.chain import Chain, start_tile, start_whole, zoom_of
from omni_core.vae.grid import Blender, Span, first_ranks, spans
from omni_core.vae.layout import Layout, patches
from omni_core.vae.statistics import shared, survey
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import release, zeros_on_disk


def run_tiled(chain: Chain, layout: Layout, x: Tensor, team: RankGroup) -> Tensor:
    """One sample."""
    x = _in_tiles(chain, layout, x, team, lambda tile, shape: tile.new_zeros(shape))
    if layout.last == len(chain.steps):
        return x
    tail = start_whole(chain.steps[layout.last :])
    ahead = math.prod(step.time_zoom for step in chain.steps[layout.last :])
    if not chain.is_video:
        return tail(x)
    size = int(1 / ahead)
    chunks = (x[:, :, max(end - size, 0) : end] for end in range(1, x.shape[2] + 1, size))
    return torch.cat([tail(chunk) for chunk in chunks], dim=2)


def decode_frames(
    chain: Chain, layout: Layout | None, latents: Tensor, team: RankGroup
) -> Iterator[Tensor]:
    """One video, a few frames at a time."""
    if layout is None:
        yield from map(start_whole(chain.steps), chain.chunks(latents))
        return

    # Keeping every tile's past frames would cost as much as not tiling. So each tile is decoded
    # to its end, and the video waits on disk, in the order in which it will be read.
    def on_disk(tile: Tensor, shape: tuple[int, ...]) -> Tensor:
        batch, channels, frames, height, width = shape
        flat = zeros_on_disk(math.prod(shape), tile.dtype)
        return flat.view(batch, frames, channels, height, width).transpose(1, 2)

    video = _in_tiles(chain, layout, latents, team, on_disk)
    for frame in video.split(1, dim=2):
        yield frame.clone()
        release(frame)


def _in_tiles(
    chain: Chain,
    layout: Layout,
    x: Tensor,
    team: RankGroup,
    zeros: Callable[[Tensor, tuple[int, ...]], Tensor],
) -> Tensor:
    x = first_ranks(x, team) if chain.decodes else x
    steps = chain.steps[layout.first : layout.last]
    chunks = list(map(start_whole(chain.steps[: layout.first]), chain.chunks(x)))
    size = chunks[0].shape[-2:]
    first = 1 if chain.decodes else chain.geometry.spatial
    read, written = (int(first * zoom_of(chain.steps[:n])) for n in (layout.first, layout.last))
    blender = Blender(*(_line(n * written // read, written, layout) for n in size))
    _tidy(x)
    side, count = patches(chain, layout)
    moments = survey(
        steps, chunks[0], min(side, min(size) // read) * read, count, not chain.decodes, team
    )

    def make(row: int, column: int) -> Tensor:
        run = start_tile(steps, size, blender.rows[row], blender.columns[column])
        _tidy(x)
        with shared(moments):
            return torch.cat([run(chunk) for chunk in chunks], dim=2)

    picture = None
    places = list(product(range(len(blender.rows)), range(len(blender.columns))))
    tiles = dealt(team, [partial(make, *place) for place in places], x.device)
    for (row, column), tile in zip(places, tiles, strict=True):
        if picture is None:
            picture = zeros(tile, (*tile.shape[:-2], *blender.size))
        blender.add(picture, row, column, tile)
        if chain.is_video and picture.is_cpu:
            release(picture.transpose(1, 2))
    assert picture is not None
    return picture


def _tidy(x: Tensor) -> None:
    if x.is_cpu:
        trim()


def _line(length: int, scale: int, layout: Layout) -> list[Span]:
    """Cut between latents. An encoder's input may end in part of one."""
    line = spans(length // scale, layout.tile, layout.overlap)
    return [(a * scale, length if b == line[-1][1] else b * scale) for a, b in line]
