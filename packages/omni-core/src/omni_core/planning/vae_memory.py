"""Estimates how a request's latents will be decoded, and how much memory that takes."""

import math
from typing import Any

from omni_core.api import Platform
from omni_core.config.settings import Settings
from omni_core.families.minimax_h3 import vae as h3
from omni_core.planning.work import Shapes, Work
from omni_core.vae import adapters
from omni_core.vae.method import Method, Room, choose_method, costs_of
from omni_core.vae.passes import passes_of
from omni_core.vae.stock_tiles import guess_method


def tiles_are_chosen(shapes: Shapes, settings: Settings) -> bool:
    """Returns whether the user or the model has settled the tiles, whatever the memory."""
    vae, tiling = shapes.vae, settings.vae_tiling
    if vae is None or adapters.family(vae):
        return tiling.tile is not None
    requested = tiling.tiles and settings.was_argument("vae_tiling")
    return requested or getattr(vae, "use_tiling", False)


def output_bytes(shapes: Shapes, settings: Settings, work: Work) -> int:
    """Returns the size of the decoded pixels, with the copies that a pipeline makes of them."""
    streams = settings.vae_tiling.tiles and adapters.streams(shapes.vae)
    streams = streams and not shapes.decodes_whole
    frames = min(work.frames, shapes.geometry.temporal) if streams else work.frames
    return 3 * 12 * work.batch * frames * work.height * work.width


def decode_method(
    shapes: Shapes,
    settings: Settings,
    work: Work,
    room: Room,
    platform: Platform,
    ranks: int,
    itemsize: int,
) -> Method:
    """Returns how one sample will be decoded: whole, in bands or in tiles."""
    vae: Any = shapes.vae
    tiling, family = settings.vae_tiling, adapters.family(vae)
    if family == adapters.H3:
        return Method(peak_bytes=h3.working_memory(vae, work.height, work.width, itemsize))
    if family is None:
        most_bytes = math.inf
        if hasattr(vae, "use_tiling") and tiles_are_chosen(shapes, settings):
            most_bytes = 0
        elif hasattr(vae, "use_tiling") and tiling.tiles:
            most_bytes = room.usable + room.reserve
        return guess_method(work.frames, work.height * work.width, itemsize, most_bytes)
    dtype = next(vae.decoder.parameters()).dtype
    chain = adapters.chain_of(vae, True)
    costs = costs_of(chain, shapes.latents(work), dtype, platform)
    on_cpu = platform.device_type == "cpu"
    return choose_method(costs, passes_of(vae, chain), tiling, room, ranks, on_cpu)


def decoded_at_once(
    shapes: Shapes, settings: Settings, work: Work, room: Room, method: Method
) -> int:
    """Returns how many samples are decoded together. A batch is sliced before it is tiled."""
    tiling = settings.vae_tiling
    is_crowded = method.tile is not None or method.peak_bytes * work.batch > room.usable
    slices = tiling.slices or (tiling.tiles and is_crowded)
    return 1 if slices and hasattr(shapes.vae, "use_slicing") else work.batch
