"""Decides the tile size, and which steps run on the whole picture, from the memory each takes.

An image VAE's tiles take their GroupNorm statistics from a survey, a run on a sample of small
patches (see statistics.py). So the survey's memory counts here too.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from omni_core.api import InputError
from omni_core.config.tiling import Tiling
from omni_core.vae.chain import Chain, input_spans, zoom_of
from omni_core.vae.grid import spans
from omni_core.vae.statistics import margins_of

_TILE_SIZES = (4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 192, 128)
"""The tile sizes to try, in pixels. They are few, so that a little more or less free memory seldom
changes the result."""
_SLACK = 1.25  # What the allocator holds beyond the live tensors, as measured on a CPU.
_BOUNDARY_SHARE = 1 / 8  # Of a tile's memory, for the tensor between tiled and untiled steps.
_LEAST_BUSY_SHARE = 0.8  # Of the ranks, averaged over the rounds in which tiles are dealt.
_SMALLEST_SHARED_TILE = 4  # Latents. A smaller tile is nearly all margin.
_PATCH_PIXELS = 16  # The side of one of the survey's patches.
_TILE_PIXELS_PER_PATCH = 640
_FEWEST_PATCHES = 96
_MOST_PATCHES = 512
_ENCODER_PATCHES = 204  # Pixels say less about a patch than a decoder's features do.


class TileLayout(NamedTuple):
    """A TileLayout gives the size of the tiles, and says that `steps[first:last]` run in them."""

    tile: int
    """In latents, as is the overlap."""
    overlap: int
    first: int
    last: int


def survey_patches(chain: Chain, layout: TileLayout) -> tuple[int, int]:
    """Returns the side in latents and the number of the survey's patches: about a tile's worth."""
    spatial = chain.geometry.spatial
    side = max(_PATCH_PIXELS // spatial, 2)
    if not chain.decodes:
        return side, _ENCODER_PATCHES
    count = (layout.tile * spatial) ** 2 // _TILE_PIXELS_PER_PATCH
    return side, min(max(count, _FEWEST_PATCHES), _MOST_PATCHES)


@dataclass(frozen=True)
class MemoryCosts:
    """Estimates the working memory for one sample, in bytes, apart from its input and output."""

    chain: Chain
    latents: tuple[int, int, int]
    """Frames, height and width."""
    itemsize: int
    fused: bool
    """Whether a kernel convolves with no copies for the norm, the padding or the layout."""

    def whole_peak(self, first: int = 0, last: int | None = None) -> int:
        """Returns the peak of running `steps[first:last]` on the whole picture."""
        area = self.latents[1] * self.latents[2]
        indices = range(len(self.chain.steps))[first:last]
        return self._peak({index: area * self._scale(index) ** 2 for index in indices}, False)

    def tiled_peak(self, layout: TileLayout) -> int:
        """Returns the peak of running the whole chain in this layout."""
        return max(self._tile_peak(layout), self._untiled_peak(layout)) + self._boundary_bytes(
            layout
        )

    def choose_layout(self, tiling: Tiling, room: float, ranks: int) -> TileLayout | None:
        """Returns the layout with the largest tiles that keep the ranks busy, and fit.

        It returns None if the picture is to run whole. Large tiles waste the least on margins, and
        get the largest survey. A tile size that the user gave is always used.
        """
        for_one_rank = self._layout_for_one_rank(tiling, room)
        if ranks == 1 or tiling.tile:
            return for_one_rank
        sides = self.latents[1:]
        largest = for_one_rank.tile if for_one_rank else max(sides)
        for size in range(largest, _SMALLEST_SHARED_TILE - 1, -1):
            overlap = self._overlap(tiling, size)
            if size < 2 * overlap:
                break
            rows, columns = (spans(side, size, overlap) for side in sides)
            count = len(rows) * len(columns)
            slots = math.ceil(count / ranks) * ranks
            # If no tile reaches this size, a smaller size will give the same tiles.
            is_tight = size == max(end - start for start, end in (*rows, *columns))
            if is_tight and count >= max(ranks, _LEAST_BUSY_SHARE * slots):
                layout = self._layout(size, overlap)
                if (
                    not tiling.tiles
                    or self.tiled_peak(layout) + self._transit_bytes(layout) <= room
                ):
                    return layout
        return for_one_rank

    def _layout_for_one_rank(self, tiling: Tiling, room: float) -> TileLayout | None:
        """Returns the largest tiles that fit, the smallest if none does, or None to run whole."""
        spatial = self.chain.geometry.spatial
        tile, _ = in_latents(tiling, spatial)
        longest_side = max(self.latents[1:])
        if not tiling.tiles:
            return None
        if tile is not None:
            return self._layout(tile, self._overlap(tiling, tile)) if tile < longest_side else None
        if self.whole_peak() <= room:
            return None
        layout = None
        for pixels in _TILE_SIZES:
            size = pixels // spatial
            overlap = self._overlap(tiling, size)
            if 2 * overlap <= size < longest_side:
                layout = self._layout(size, overlap)
                if self.tiled_peak(layout) <= room:
                    break
        if layout is None or self.tiled_peak(layout) >= self.whole_peak():
            return None
        return layout

    def _layout(self, tile: int, overlap: int) -> TileLayout:
        """Returns the layout for a tile size.

        As many low-resolution steps as memory allows see the whole picture, and so are exact.
        """
        if self.chain.decodes:
            return self._decoder_layout(tile, overlap)
        return self._encoder_layout(tile, overlap)

    def _overlap(self, tiling: Tiling, tile: int) -> int:
        """Returns the overlap in latents. Steps of a known reach need none, and compute margins."""
        spatial = self.chain.geometry.spatial
        if self.chain.is_opaque:
            return blended_overlap(tiling, spatial, tile)
        return in_latents(tiling, spatial)[1] or 0

    def _global_steps(self) -> list[int]:
        """Returns the indices of the steps that read the whole picture, and so cannot be tiled."""
        return [index for index, step in enumerate(self.chain.steps) if step.reach is None]

    def _encoder_layout(self, tile: int, overlap: int) -> TileLayout:
        """Tiles as few steps as it can, since each tiled level doubles the survey's margins."""
        latest = min(self._global_steps(), default=len(self.chain.steps))
        options = [TileLayout(tile, overlap, 0, last) for last in range(1, latest + 1)]
        peaks = {option: self.tiled_peak(option) for option in options}
        acceptable = (1 + _BOUNDARY_SHARE) * min(peaks.values())
        return next(option for option in options if peaks[option] <= acceptable)

    def _decoder_layout(self, tile: int, overlap: int) -> TileLayout:
        """Begins the tiles as late as it can, while the untiled steps cost no more than a tile."""
        count = len(self.chain.steps)
        earliest = max(self._global_steps(), default=-1) + 1
        chosen = TileLayout(tile, overlap, earliest, count)
        tile_peak = self._tile_peak(chosen)
        for first in range(earliest + 1, count):
            option = TileLayout(tile, overlap, first, count)
            keeps_too_much = self._boundary_bytes(option) > tile_peak * _BOUNDARY_SHARE
            if keeps_too_much or self._untiled_peak(option) > tile_peak:
                break
            chosen = option
        return chosen

    def _transit_bytes(self, layout: TileLayout) -> int:
        """Returns the bytes of two finished tiles: a rank's own, and one that it receives."""
        side = layout.tile * self._scale(layout.last)
        frames = self._frames(layout.last) * self.latents[0]
        channels = self.chain.steps[layout.last - 1].channels[1]
        return int(2 * channels * side**2 * frames * self.itemsize)

    def _scale(self, index: int) -> Fraction:
        """Returns the pixels along each side of a latent, at that step's input."""
        return self.chain.input_scale * zoom_of(self.chain.steps[:index])

    def _frames(self, index: int) -> Fraction:
        """Returns the frames in a chunk, at that step's input."""
        if self.latents[0] == 1:
            return Fraction(1)
        first = Fraction(1 if self.chain.decodes else self.chain.geometry.temporal)
        return math.prod((step.time_zoom for step in self.chain.steps[:index]), start=first)

    def _untiled_peak(self, layout: TileLayout) -> int:
        return max(self.whole_peak(0, layout.first), self.whole_peak(layout.last))

    def _tile_peak(self, layout: TileLayout) -> int:
        """Returns the peak of one tile, or of the survey if that is higher."""
        heights, widths = (self._read_lengths(layout, side) for side in self.latents[1:])
        tile_areas = {
            index: Fraction(height * width)
            for index, (height, width) in enumerate(zip(heights, widths, strict=True), layout.first)
        }
        patch_side, count = survey_patches(self.chain, layout)
        count = min(count, math.prod(math.ceil(side / patch_side) for side in self.latents[1:]))
        margins = margins_of(self.chain.steps[layout.first : layout.last])
        survey_areas = {
            index: count * (patch_side * self._scale(index) + 2 * margin) ** 2
            for index, margin in enumerate(margins[:-1], layout.first)
        }
        return max(self._peak(tile_areas, True), self._peak(survey_areas, True))

    def _read_lengths(self, layout: TileLayout, side: int) -> list[int]:
        """Returns how much of a side each tiled step reads, for the largest tile, at the centre."""
        tile = max(end - start for start, end in spans(side, layout.tile, layout.overlap))
        start = (side - tile) // 2
        output_scale = self._scale(layout.last)
        wanted = int(start * output_scale), int((start + tile) * output_scale)
        steps = self.chain.steps[layout.first : layout.last]
        read = input_spans(steps, int(side * self._scale(layout.first)), wanted)
        return [end - start for start, end in read[:-1]]

    def _boundary_bytes(self, layout: TileLayout) -> int:
        """Returns the size of the tensor between the tiled steps and the others."""
        steps = self.chain.steps
        index = layout.first if self.chain.decodes else layout.last
        if index in (0, len(steps)):
            return 0
        values = steps[index].channels[0] * self._frames(index) * self._scale(index) ** 2
        return int(values * math.prod(self.latents) * self.itemsize)

    def _peak(self, areas: dict[int, Fraction], in_tiles: bool) -> int:
        """Returns the peak of running some steps, given the area of each one's input by index."""
        peak = history = 0.0
        for index, area in areas.items():
            step = self.chain.steps[index]
            read = step.channels[0] * self._frames(index)
            written = step.channels[1] * self._frames(index + 1) * step.zoom**2
            if not self.fused:
                extra_copies = 2
            elif step.normalizes and in_tiles:  # A tile is normalized apart from the kernel.
                extra_copies = 1
            else:
                extra_copies = 0
            values = read + step.copies * written + extra_copies * max(read, written)
            peak = max(peak, float(area * values))
            # A single frame leaves one frame of history, and not two.
            history += float(area * step.history) / (2 if self.latents[0] == 1 else 1)
        return int((peak + history) * self.itemsize * _SLACK)


def in_latents(tiling: Tiling, spatial: int) -> tuple[int | None, int | None]:
    """Returns the tile size and the overlap that were given, rounded down to whole latents."""
    tile, overlap = (None if n is None else n // spatial for n in (tiling.tile, tiling.overlap))
    if tile is not None and tile <= (overlap or 0):
        raise InputError(
            f"A tile of {tiling.tile} pixels is too small: this VAE works in steps of {spatial}. "
            f"Give at least {((overlap or 0) + 1) * spatial}."
        )
    return tile, overlap


def blended_overlap(tiling: Tiling, spatial: int, tile: int) -> int:
    """Returns the overlap, in latents, of tiles that have no margins. It defaults to a quarter."""
    _, overlap = in_latents(tiling, spatial)
    return tile // 4 if overlap is None else overlap
