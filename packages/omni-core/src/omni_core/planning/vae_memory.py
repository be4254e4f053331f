"""Estimates how a request's latents will be decoded, on which kernel, and in how much memory."""

import math
from typing import Any

from omni_core.api import Platform, Problem, VaeShape
from omni_core.config.settings import Settings
from omni_core.kernels.selection import Route, Selector
from omni_core.planning.work import Shapes, Work
from omni_core.vae.adapters import StepwiseAdapter, TrainedTilesAdapter, adapter_of
from omni_core.vae.method import (
    STREAMS_TO_FIT,
    Method,
    Room,
    choose_method,
    costs_of,
    decoded_bytes,
)
from omni_core.vae.passes import passes_of
from omni_core.vae.router import passed_over
from omni_core.vae.stock_tiles import guess_method

_BYTES_PER_PIXEL = 3 * 12  # RGB, with the copies that a pipeline makes.


def tiles_are_chosen(shapes: Shapes, settings: Settings) -> bool:
    """Returns whether the user or the model has settled the tiles, whatever the memory."""
    tiling = settings.vae_tiling
    if shapes.vae is None or adapter_of(shapes.vae).declares_geometry:
        return tiling.tile is not None
    requested = tiling.tiles and settings.was_argument("vae_tiling")
    return requested or getattr(shapes.vae, "use_tiling", False)


def output_bytes(shapes: Shapes, settings: Settings, work: Work) -> int:
    """Returns the size of the decoded pixels, with the copies that a pipeline makes of them."""
    frames = work.frames
    if _streams(shapes, settings):
        frames = min(frames, shapes.geometry.temporal)
    return _BYTES_PER_PIXEL * work.batch * frames * work.height * work.width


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
    tiling = settings.vae_tiling
    adapter = adapter_of(vae)
    if isinstance(adapter, TrainedTilesAdapter):
        return Method(peak_bytes=adapter.working_memory(work.height, work.width, itemsize))
    if isinstance(adapter, StepwiseAdapter):
        dtype = next(vae.decoder.parameters()).dtype
        chain = adapter.chain(decodes=True)
        costs = costs_of(chain, shapes.latents(work), dtype, platform)
        on_cpu = platform.device_type == "cpu"
        return choose_method(costs, passes_of(vae, chain), tiling, room, ranks, on_cpu)
    most_bytes = math.inf
    if hasattr(vae, "use_tiling") and tiles_are_chosen(shapes, settings):
        most_bytes = 0
    elif hasattr(vae, "use_tiling") and tiling.tiles:
        most_bytes = room.usable + room.reserve
    return guess_method(work.frames, work.height * work.width, itemsize, most_bytes)


def decoded_at_once(
    shapes: Shapes, settings: Settings, work: Work, room: Room, method: Method
) -> int:
    """Returns how many samples are decoded together. A batch is sliced before it is tiled."""
    tiling = settings.vae_tiling
    is_crowded = method.tile is not None or method.peak_bytes * work.batch > room.usable
    slices = tiling.slices or (tiling.tiles and is_crowded)
    return 1 if slices and hasattr(shapes.vae, "use_slicing") else work.batch


def decode_route(
    shapes: Shapes, settings: Settings, work: Work, room: Room, method: Method, selector: Selector
) -> Route | None:
    """Returns the `vae_decode` kernel that a plan would run, and why better-ranked ones would not.

    It returns None for a model with no VAE. What only a run can show is left out: autocast,
    conditioning, and whether the kernel passes its first use.
    """
    vae: Any = shapes.vae
    if vae is None:
        return None
    frames, height, width = shapes.latents(work)
    if method.tile is not None and method.bands is None:
        tile = method.tile // shapes.geometry.spatial
        height, width = min(height, tile), min(width, tile)
    config = getattr(vae, "config", None)
    channels = getattr(config, "latent_channels", None) or getattr(config, "z_dim", 0)
    batch = decoded_at_once(shapes, settings, work, room, method)
    shape = VaeShape(type(vae).__name__, batch, channels, frames, height, width)
    features = frozenset({"video"} if shapes.geometry.temporal > 1 else ())
    dtype = next(getattr(vae, "decoder", vae).parameters()).dtype
    problem = Problem("vae_decode", selector.backend.device_type, dtype, features, shape)
    choice = selector.choose(problem, None)

    reason = method.reason_to_skip_kernel()
    if not reason and _streams(shapes, settings) and isinstance(adapter_of(vae), StepwiseAdapter):
        video_bytes = decoded_bytes(shapes.geometry, frames * height * width, dtype.itemsize)
        if method.tile is not None or method.peak_bytes + video_bytes > room.usable:
            reason = STREAMS_TO_FIT
    return passed_over(choice, reason) if reason else choice.route


def _streams(shapes: Shapes, settings: Settings) -> bool:
    """Returns whether the video will be decoded a few frames at a time."""
    can_stream = adapter_of(shapes.vae).streams_frames and not shapes.decodes_whole
    return settings.vae_tiling.tiles and can_stream
