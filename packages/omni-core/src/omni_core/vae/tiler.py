"""Runs one sample in tiles: through encoders and decoders, of pictures and of video."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import product

import torch
from torch import Tensor

from omni_core.mesh.outcomes import run_across_ranks
from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.chain import (
    Chain,
    Function,
    causal_chunks,
    run_at_scale,
    start_tile,
    start_whole,
    zoom_of,
)
from omni_core.vae.grid import Blender, Span, latents_of_first_rank, spans
from omni_core.vae.layout import TileLayout, survey_patches
from omni_core.vae.statistics import survey, using_moments
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import release, zeros_on_disk

_MakeZeros = Callable[[Tensor, tuple[int, ...]], Tensor]
"""Gives the picture that tiles are added to, from the first tile and the picture's shape."""


def run_tiled(chain: Chain, layout: TileLayout, x: Tensor, group: RankGroup) -> Tensor:
    """Runs one sample through a chain, with the layout's steps in tiles and the others whole."""
    x = _run_up_to_last_tiled_step(chain, layout, x, group, _zeros_in_memory)
    later_steps = chain.steps[layout.last :]
    if not later_steps:
        return x
    run_later_steps = start_whole(later_steps)
    if not chain.is_video:
        return run_later_steps(x)
    frames_per_latent = int(1 / math.prod(step.time_zoom for step in later_steps))
    return torch.cat([run_later_steps(c) for c in causal_chunks(x, frames_per_latent)], dim=2)


def run_blended(
    run_tile: Function, chain: Chain, tile: int, overlap: int, x: Tensor, group: RankGroup
) -> Tensor:
    """Runs one sample in overlapping tiles, each through a function that is the whole VAE.

    The tile and the overlap are in latents.
    """
    if chain.decodes:
        x = latents_of_first_rank(x, group)
    input_scale = chain.input_scale
    output_scale = chain.geometry.spatial if chain.decodes else 1
    zoom = Fraction(output_scale, input_scale)
    sides = x.shape[-2:]
    rows, columns = (_tile_spans(side, input_scale, tile, overlap) for side in sides)
    output_sides = (side // input_scale * output_scale for side in sides)
    blender = Blender(*(_tile_spans(side, output_scale, tile, overlap) for side in output_sides))

    def make_tile(row: int, column: int) -> Tensor:
        _trim_heap(x)
        return run_at_scale(run_tile, zoom, x[..., slice(*rows[row]), slice(*columns[column])])

    return _blend(blender, make_tile, group, x.device, _zeros_in_memory)


def decode_frames(
    chain: Chain, layout: TileLayout | None, latents: Tensor, group: RankGroup
) -> Iterator[Tensor]:
    """Decodes one video, and yields it a few frames at a time."""
    if layout is None:
        yield from map(start_whole(chain.steps), chain.chunks(latents))
        return
    # Keeping every tile's past frames would cost as much as not tiling. So each tile is decoded
    # to its end, and the video waits on disk, in the order in which it will be read.
    video = _run_up_to_last_tiled_step(chain, layout, latents, group, _video_on_disk)
    for frame in video.split(1, dim=2):
        yield frame.clone()
        release(frame)


def _run_up_to_last_tiled_step(
    chain: Chain, layout: TileLayout, x: Tensor, group: RankGroup, make_zeros: _MakeZeros
) -> Tensor:
    if chain.decodes:
        x = latents_of_first_rank(x, group)
    steps = chain.steps[layout.first : layout.last]
    chunks = list(map(start_whole(chain.steps[: layout.first]), chain.chunks(x)))
    size = chunks[0].shape[-2:]
    # Values along each side of a latent, before and after the tiled steps.
    input_scale = int(chain.input_scale * zoom_of(chain.steps[: layout.first]))
    output_scale = int(chain.input_scale * zoom_of(chain.steps[: layout.last]))
    rows, columns = (
        _tile_spans(side * output_scale // input_scale, output_scale, layout.tile, layout.overlap)
        for side in size
    )
    _trim_heap(x)
    patch_latents, patch_count = survey_patches(chain, layout)
    patch_side = min(patch_latents, min(size) // input_scale) * input_scale
    moments = survey(
        steps, chunks[0], patch_side, patch_count, is_pixels=not chain.decodes, group=group
    )

    def make_tile(row: int, column: int) -> Tensor:
        run = start_tile(steps, size, rows[row], columns[column])
        _trim_heap(x)
        with using_moments(moments):
            return torch.cat([run(chunk) for chunk in chunks], dim=2)

    return _blend(Blender(rows, columns), make_tile, group, x.device, make_zeros)


def _blend(
    blender: Blender,
    make_tile: Callable[[int, int], Tensor],
    group: RankGroup,
    device: torch.device,
    make_zeros: _MakeZeros,
) -> Tensor:
    """Deals the tiles to the ranks, and adds each to the picture as it arrives."""
    picture = None
    places = list(product(range(len(blender.rows)), range(len(blender.columns))))
    tiles = run_across_ranks(group, [partial(make_tile, *place) for place in places], device)
    for (row, column), tile in zip(places, tiles, strict=True):
        if picture is None:
            picture = make_zeros(tile, (*tile.shape[:-2], *blender.size))
        blender.add(picture, row, column, tile)
        if picture.ndim == 5 and picture.is_cpu:  # A video on disk need not stay in memory.
            release(picture.transpose(1, 2))
    assert picture is not None
    return picture


def _zeros_in_memory(tile: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tile.new_zeros(shape)


def _video_on_disk(tile: Tensor, shape: tuple[int, ...]) -> Tensor:
    batch, channels, frames, height, width = shape
    flat = zeros_on_disk(math.prod(shape), tile.dtype)
    return flat.view(batch, frames, channels, height, width).transpose(1, 2)


def _trim_heap(x: Tensor) -> None:
    if x.is_cpu:
        trim()


def _tile_spans(length: int, scale: int, tile: int, overlap: int) -> list[Span]:
    """Returns the tiles along a side that has `scale` values for each latent.

    They are cut between latents. The last tile also takes any pixels short of a whole latent.
    """
    latent_spans = spans(length // scale, tile, overlap)
    last_end = latent_spans[-1][1]
    return [
        (start * scale, length if end == last_end else end * scale) for start, end in latent_spans
    ]
