"""Chooses how one sample goes through a VAE. The plan and the VAE itself both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from omni_core.api import Platform, VaeGeometry
from omni_core.config.tiling import Tiling
from omni_core.vae.band_plan import BandPlan, plan_bands
from omni_core.vae.chain import Chain
from omni_core.vae.layout import MemoryCosts, TileLayout
from omni_core.vae.passes import Pass

STREAMS_TO_FIT = "the video does not fit in memory whole, so it is decoded a few frames at a time"
"""Why a VAE kernel is passed over for a video that is streamed."""


@dataclass(frozen=True, kw_only=True)
class VaeMemory:
    """Room is the memory that there is for a VAE's work, in bytes."""

    usable: float
    reserve: float
    """A safety margin beyond `usable`. It is spent only to avoid an approximate result."""


@dataclass(frozen=True, kw_only=True)
class TilingMethod:
    """A Method says how one sample runs: in bands, in tiles, or whole if it has no `tile`."""

    peak_bytes: int
    bands: BandPlan | None = None
    layout: TileLayout | None = None
    """Our own tiles. With a `tile` but neither bands nor a layout, the tiles are diffusers' own."""
    tile: int | None = None
    """In pixels: the side of a tile, or the height of a band."""
    ranks: int = 1
    """How many ranks share the work."""
    is_approximate: bool = False
    tiles_on_kernel: bool = False
    """Whether each tile goes whole to a VAE kernel, and not through the layout's steps."""

    def describe(self) -> str:
        """Returns the words that follow "decoded" or "decodes" in a report."""
        if self.tile is None:
            return "whole"
        if self.bands is not None:
            return f"exactly in bands of {self.tile} rows"
        return f"{'approximately ' if self.is_approximate else ''}in tiles of {self.tile}"

    def reason_to_skip_kernel(self) -> str | None:
        """Returns why a kernel that runs the whole VAE cannot follow this method, if it cannot."""
        if self.tile is None or self.is_approximate:
            return None
        if self.bands is None:
            return (
                "this VAE's tiles are exact because they run layer by layer, and tiles of the "
                "kernel would be approximate"
            )
        purpose = "is shared among ranks" if self.ranks > 1 else "does not fit in memory whole"
        return (
            f"the sample {purpose}, and exact bands run layer by layer. Give a tile size to run "
            "the kernel on approximate tiles"
        )


def decoded_bytes(geometry: VaeGeometry, latent_pixels: int, itemsize: int) -> int:
    """Returns the size of the RGB pixels that so many latents decode to, and of one copy."""
    return 2 * 3 * latent_pixels * geometry.spatial**2 * geometry.temporal * itemsize


def costs_of(
    chain: Chain, latents: tuple[int, ...], dtype: torch.dtype, platform: Platform
) -> MemoryCosts:
    """Returns the memory estimates for one sample, whose latents have that size."""
    fused = any(
        kernel.operator == "convolution" and dtype in kernel.limits.dtypes
        for kernel in platform.kernels()
    )
    frames, height, width = (1, *latents)[-3:]
    return MemoryCosts(chain, (frames, height, width), dtype.itemsize, fused)


def choose_method(
    costs: MemoryCosts,
    passes: Sequence[Pass] | None,
    tiling: Tiling,
    room: VaeMemory,
    ranks: int,
    on_cpu: bool,
) -> TilingMethod:
    """Returns how a sample runs in that room. `passes` is None if it cannot run in bands."""
    chain = costs.chain
    whole = TilingMethod(peak_bytes=costs.whole_peak())
    if 0 in costs.latents:
        return whole
    if passes is not None and tiling.tile is None:
        return _bands(costs, passes, tiling, room, ranks, on_cpu) or whole
    # Only the video VAEs have no norm that ties a tile to the rest of the picture.
    is_approximate = chain.is_opaque or not chain.is_video
    may_run_whole = tiling.tile is None and ranks == 1
    if is_approximate and may_run_whole and whole.peak_bytes <= room.usable + room.reserve:
        return whole
    layout = costs.choose_layout(tiling, room.usable, ranks)
    if layout is None:
        return whole
    return TilingMethod(
        peak_bytes=costs.tiled_peak(layout),
        layout=layout,
        tile=layout.tile * chain.geometry.spatial,
        ranks=ranks,
        is_approximate=is_approximate,
    )


def _bands(
    costs: MemoryCosts,
    passes: Sequence[Pass],
    tiling: Tiling,
    room: VaeMemory,
    ranks: int,
    on_cpu: bool,
) -> TilingMethod | None:
    """Returns the method of exact bands, or None if they are not needed or would save nothing."""
    whole_bytes = costs.whole_peak()
    _, height, width = costs.latents
    if height < ranks:  # Each rank needs a row of latents.
        ranks = 1
    if ranks == 1 and (not tiling.tiles or whole_bytes <= room.usable):
        return None
    size = height * costs.chain.input_scale, width * costs.chain.input_scale
    bands = plan_bands(passes, size, costs.itemsize, room.usable, ranks, on_cpu)
    if ranks == 1 and bands.least_bytes >= whole_bytes:
        return None
    return TilingMethod(peak_bytes=bands.peak_bytes, bands=bands, tile=bands.rows, ranks=ranks)
