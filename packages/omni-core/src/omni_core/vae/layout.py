"""Decides the tile size, and which steps run on the whole picture, from the memory each takes."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from omni_core.api import InputError
from omni_core.config.tiling import Tiling
from omni_core.vae.chain import Chain, windows, zoom_of
from omni_core.vae.grid import spans
from omni_core.vae.statistics import margins_of

SIZES = (4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 192, 128)
"""Few, so that a little more or less free memory seldom changes the result."""
_SLACK = 1.25  # What the allocator holds beyond the live tensors, as measured on a CPU.
_KEPT_SHARE = 1 / 8  # Of a tile's memory, for the untiled steps' result.
_BUSY = 0.8  # The share of the ranks that has a tile, over all rounds.
_LEAST_SPREAD = 4  # Latents. A smaller tile is nearly all margin.


class Layout(NamedTuple):
    tile: int
    """In latents, as is the overlap."""
    overlap: int
    first: int
    last: int
    """`steps[first:last]` run in tiles."""


def patches(chain: Chain, layout: Layout) -> tuple[int, int]:
    """The side in latents of the survey's patches, and their number: about one tile's worth."""
    spatial = chain.geometry.spatial
    if not chain.decodes:  # Pixels say less about a patch than a decoder's features do.
        return max(16 // spatial, 2), 204
    return max(16 // spatial, 2), min(max((layout.tile * spatial) ** 2 // 640, 96), 512)


@dataclass(frozen=True)
class Costs:
    """Estimates of the working memory for one sample, in bytes, apart from input and output."""

    chain: Chain
    latents: tuple[int, int, int]
    """Frames, height and width."""
    itemsize: int
    fused: bool
    """Whether a kernel convolves with no copies for the norm, the padding or the layout."""

    def whole(self, first: int = 0, last: int | None = None) -> int:
        area = self.latents[1] * self.latents[2]
        indices = range(len(self.chain.steps))[first:last]
        return self._run({index: area * self._side(index) ** 2 for index in indices}, False)

    def tiled(self, layout: Layout) -> int:
        others = self.whole(0, layout.first), self.whole(layout.last)
        return max(self._tile(layout), *others) + self._kept(layout)

    def layout(self, tile: int, overlap: int) -> Layout:
        """As many low-resolution steps as memory allows see the whole picture, so are exact."""
        steps = self.chain.steps
        wide = [index for index, step in enumerate(steps) if step.reach is None]
        if not self.chain.decodes:  # Each level that is tiled doubles the survey's margins.
            lasts = range(1, min(wide, default=len(steps)) + 1)
            costs = {o: self.tiled(o) for o in (Layout(tile, overlap, 0, last) for last in lasts)}
            return next(o for o in costs if costs[o] <= (1 + _KEPT_SHARE) * min(costs.values()))
        firsts = range(max(wide, default=-1) + 1, len(steps))
        options = [Layout(tile, overlap, first, len(steps)) for first in firsts]
        room, chosen = self._tile(options[0]), options[0]
        for option in options[1:]:
            untiled = max(self.whole(0, option.first), self.whole(option.last))
            if self._kept(option) > room * _KEPT_SHARE or untiled > room:
                break
            chosen = option
        return chosen

    def choose(self, tiling: Tiling, room: float) -> Layout | None:
        """None if the picture is to run whole. If nothing fits, the smallest layout."""
        spatial = self.chain.geometry.spatial
        tile, overlap = in_latents(tiling, spatial)
        if not tiling.tiles or (tile is None and self.whole() <= room):
            return None
        sizes = [tile] if tile else [size // spatial for size in SIZES]
        layout = None
        for size in sizes:
            shared = overlap if overlap is not None else size // 4 * self.chain.is_opaque
            if size < max(self.latents[1:]) and (tile or size >= 2 * shared):
                layout = self.layout(size, shared)
                if self.tiled(layout) <= room:
                    break
        return layout if tile or not layout or self.tiled(layout) < self.whole() else None

    def spread(self, tiling: Tiling, room: float, ranks: int) -> Layout | None:
        """The largest tiles that keep the ranks busy and fit. They have the least margin, and the
        fullest survey. A size that was given stands."""
        alone, sides = self.choose(tiling, room), self.latents[1:]
        if ranks == 1 or tiling.tile:
            return alone
        _, overlap = in_latents(tiling, self.chain.geometry.spatial)
        for size in range(alone.tile if alone else max(sides), _LEAST_SPREAD - 1, -1):
            shared = overlap if overlap is not None else size // 4 * self.chain.is_opaque
            if size < 2 * shared:
                break
            lines = [spans(side, size, shared) for side in sides]
            count = math.prod(map(len, lines))
            is_tight = size == max(end - start for line in lines for start, end in line)
            if is_tight and count >= max(ranks, _BUSY * (count + -count % ranks)):
                layout = self.layout(size, shared)
                if not tiling.tiles or self.tiled(layout) + self._in_transit(layout) <= room:
                    return layout
        return alone

    def _in_transit(self, layout: Layout) -> int:
        """A rank's finished tile with all its frames, and one that it is sent."""
        side, frames = layout.tile * self._side(layout.last), self._frames(layout.last)
        channels = self.chain.steps[layout.last - 1].channels[1]
        return int(2 * channels * side**2 * frames * self.latents[0] * self.itemsize)

    def _side(self, index: int) -> Fraction:
        """Pixels along each side of a latent, at that step's input."""
        first = 1 if self.chain.decodes else self.chain.geometry.spatial
        return first * zoom_of(self.chain.steps[:index])

    def _frames(self, index: int) -> Fraction:
        """In a chunk, at that step's input."""
        if self.latents[0] == 1:
            return Fraction(1)
        first = Fraction(1 if self.chain.decodes else self.chain.geometry.temporal)
        return math.prod((step.time_zoom for step in self.chain.steps[:index]), start=first)

    def _tile(self, layout: Layout) -> int:
        steps, lengths = self.chain.steps[layout.first : layout.last], []
        for whole in self.latents[1:]:
            tile = max(end - start for start, end in spans(whole, layout.tile, layout.overlap))
            start = (whole - tile) // 2
            wanted = (
                int(start * self._side(layout.last)),
                int((start + tile) * self._side(layout.last)),
            )
            read = windows(steps, int(whole * self._side(layout.first)), wanted)
            lengths.append([end - start for start, end in read[:-1]])
        areas = (Fraction(height * width) for height, width in zip(*lengths, strict=True))
        side, count = patches(self.chain, layout)
        count = min(count, math.prod(math.ceil(whole / side) for whole in self.latents[1:]))
        surveyed = {
            index: count * (side * self._side(index) + 2 * margin) ** 2
            for index, margin in enumerate(margins_of(steps)[:-1], layout.first)
        }
        return max(self._run(dict(enumerate(areas, layout.first)), True), self._run(surveyed, True))

    def _kept(self, layout: Layout) -> int:
        """The tensor between the tiled steps and the others."""
        steps, index = self.chain.steps, layout.first if self.chain.decodes else layout.last
        if index in (0, len(steps)):
            return 0
        values = steps[index].channels[0] * self._frames(index) * self._side(index) ** 2
        return int(values * math.prod(self.latents) * self.itemsize)

    def _run(self, areas: dict[int, Fraction], in_tiles: bool) -> int:
        peak = history = 0.0
        for index, area in areas.items():
            step = self.chain.steps[index]
            read = step.channels[0] * self._frames(index)
            written = step.channels[1] * self._frames(index + 1) * step.zoom**2
            spare = (step.normalizes and in_tiles) if self.fused else 2
            peak = max(
                peak, float(area * (read + step.copies * written + spare * max(read, written)))
            )
            history += float(area * step.history) / (2 if self.latents[0] == 1 else 1)
        return int((peak + history) * self.itemsize * _SLACK)


def in_latents(tiling: Tiling, spatial: int) -> tuple[int | None, int | None]:
    """The tile and the overlap, rounded down."""
    tile, overlap = (None if n is None else n // spatial for n in (tiling.tile, tiling.overlap))
    if tile is not None and tile <= (overlap or 0):
        raise InputError(
            f"A tile of {tiling.tile} pixels is too small: this VAE works in steps of {spatial}. "
            f"Give at least {((overlap or 0) + 1) * spatial}."
        )
    return tile, overlap
