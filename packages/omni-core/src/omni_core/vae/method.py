"""Chooses how one sample goes through a VAE. The plan and the VAE itself both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from omni_core.api import Platform
from omni_core.config.tiling import Tiling
from omni_core.vae.band_plan import BandPlan, plan_bands
from omni_core.vae.chain import Chain
from omni_core.vae.layout import Costs, Layout
from omni_core.vae.passes import Pass


@dataclass(frozen=True, kw_only=True)
class Room:
    """The memory that there is for a VAE's work, in bytes."""

    usable: float
    reserve: float
    """More, which is kept back because costs are estimates. It is used only to stay exact."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """With neither bands nor a layout, the picture runs whole."""

    peak_bytes: int
    bands: BandPlan | None = None
    layout: Layout | None = None
    tile: int | None = None
    """In pixels: the side of a tile, or the height of a band."""
    ranks: int = 1
    """How many share the work."""
    is_approximate: bool = False

    def describe(self) -> str:
        if self.tile is None:
            return "whole"
        if self.bands is not None:
            return f"exactly in bands of {self.tile} rows"
        return f"{'approximately ' if self.is_approximate else ''}in tiles of {self.tile}"


def costs_of(chain: Chain, latents: tuple[int, ...], dtype: torch.dtype, on: Platform) -> Costs:
    fused = any(k.operator == "convolution" and dtype in k.limits.dtypes for k in on.kernels())
    frames, height, width = (1, *latents)[-3:]
    return Costs(chain, (frames, height, width), dtype.itemsize, fused)


def choose_method(
    costs: Costs,
    passes: Sequence[Pass] | None,
    tiling: Tiling,
    room: Room,
    ranks: int,
    on_cpu: bool,
) -> Method:
    """`passes` is None for a VAE that cannot run in bands."""
    chain, whole = costs.chain, Method(peak_bytes=costs.whole())
    if not min(costs.latents):
        return whole
    if passes is not None and tiling.tile is None:
        return _whole_or_bands(costs, passes, tiling, room, ranks, on_cpu)
    # Only the video VAEs have no norm that ties a tile to the rest of the picture.
    is_approximate = chain.is_opaque or not chain.is_video
    is_optional = tiling.tile is None and ranks == 1
    if is_approximate and is_optional and whole.peak_bytes <= room.usable + room.reserve:
        return whole
    layout = costs.spread(tiling, room.usable, ranks)
    if layout is None:
        return whole
    return Method(
        peak_bytes=costs.tiled(layout),
        layout=layout,
        tile=layout.tile * chain.geometry.spatial,
        ranks=ranks,
        is_approximate=is_approximate,
    )


def _whole_or_bands(
    costs: Costs, passes: Sequence[Pass], tiling: Tiling, room: Room, ranks: int, on_cpu: bool
) -> Method:
    whole, (_, height, width) = Method(peak_bytes=costs.whole()), costs.latents
    if height < ranks:  # Each rank needs a row of latents.
        ranks = 1
    if ranks == 1 and (not tiling.tiles or whole.peak_bytes <= room.usable):
        return whole
    scale = 1 if costs.chain.decodes else costs.chain.geometry.spatial
    size = height * scale, width * scale
    bands = plan_bands(passes, size, costs.itemsize, room.usable, ranks, on_cpu)
    if ranks == 1 and bands.least_bytes >= whole.peak_bytes:
        return whole
    return Method(peak_bytes=bands.peak_bytes, bands=bands, tile=bands.rows, ranks=ranks)
