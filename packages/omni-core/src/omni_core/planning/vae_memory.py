"""Estimates how a request's latents will be decoded, on which kernel, and in how much memory."""

import math
from typing import Any

from torch import nn

from omni_core.api import Platform, Problem, VaeShape
from omni_core.config.settings import Settings
from omni_core.kernels.selection import Route, Selector
from omni_core.planning.work import PipelineShapes, RequestSize
from omni_core.vae.adapters import StepwiseAdapter, TrainedTilesAdapter, adapter_of
from omni_core.vae.library_tiles import guess_method
from omni_core.vae.method import (
    STREAMS_TO_FIT,
    TilingMethod,
    VaeMemory,
    choose_method,
    costs_of,
    decoded_bytes,
)
from omni_core.vae.passes import passes_of
from omni_core.vae.router import passed_over

_BYTES_PER_PIXEL = 3 * 12  # RGB, with the copies that a pipeline makes.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def tiles_are_chosen(shapes: PipelineShapes, settings: Settings) -> bool:
    """Returns whether the user or the model has settled the tiles, whatever the memory."""
    tiling = settings.vae_tiling
    if shapes.vae is None or adapter_of(shapes.vae).declares_geometry:
        return tiling.tile is not None
    requested = tiling.tiles and settings.was_argument("vae_tiling")
    return requested or getattr(shapes.vae, "use_tiling", False)


def output_bytes(shapes: PipelineShapes, settings: Settings, work: RequestSize) -> int:
    """Returns the size of the decoded pixels, with the copies that a pipeline makes of them."""
    frames = work.frames
    if _streams(shapes, settings):
        frames = min(frames, shapes.geometry.temporal)
    return _BYTES_PER_PIXEL * work.batch * frames * work.height * work.width


def decode_method(
    shapes: PipelineShapes,
    settings: Settings,
    work: RequestSize,
    room: VaeMemory,
    platform: Platform,
    ranks: int,
    itemsize: int,
) -> TilingMethod:
    """Returns how one sample will be decoded: whole, in bands or in tiles."""
    vae: Any = shapes.vae
    tiling = settings.vae_tiling
    adapter = adapter_of(vae)
    if isinstance(adapter, TrainedTilesAdapter):
        return TilingMethod(peak_bytes=adapter.working_memory(work.height, work.width, itemsize))
    if isinstance(adapter, StepwiseAdapter):
        dtype = next(vae.decoder.parameters()).dtype
        chain = adapter.chain(decodes=True)
        costs = costs_of(chain, shapes.latents(work), dtype, platform)
        on_cpu = platform.device_type == "cpu"
        return choose_method(costs, passes_of(vae, chain), tiling, room, ranks, on_cpu)
    tile_above = math.inf
    if hasattr(vae, "use_tiling") and tiles_are_chosen(shapes, settings):
        tile_above = 0
    elif hasattr(vae, "use_tiling") and tiling.tiles:
        tile_above = room.usable + room.reserve
    return guess_method(work.frames, work.height * work.width, itemsize, tile_above)


def decoded_at_once(
    shapes: PipelineShapes,
    settings: Settings,
    work: RequestSize,
    room: VaeMemory,
    method: TilingMethod,
) -> int:
    """Returns how many samples are decoded together. A batch is sliced before it is tiled."""
    tiling = settings.vae_tiling
    is_crowded = method.tile is not None or method.peak_bytes * work.batch > room.usable
    slices = tiling.slices or (tiling.tiles and is_crowded)
    return 1 if slices and hasattr(shapes.vae, "use_slicing") else work.batch


def decode_route(
    shapes: PipelineShapes,
    settings: Settings,
    work: RequestSize,
    room: VaeMemory,
    method: TilingMethod,
    selector: Selector,
) -> Route | None:
    """Returns the `vae_decode` kernel that a plan would run, and why better-ranked ones would not.

    It returns None for a model with no VAE. What only a run can show is left out: autocast,
    conditioning, whether the kernel passes its first use, and how diffusers cuts its own tiles.
    """
    if shapes.vae is None:
        return None
    batch = decoded_at_once(shapes, settings, work, room, method)
    problem = _decode_problem(shapes, settings, work, method, batch, selector.backend.device_type)
    choice = selector.choose(problem, None)

    reason = method.reason_to_skip_kernel()
    is_stepwise = isinstance(adapter_of(shapes.vae), StepwiseAdapter)
    if not reason and is_stepwise and _streams(shapes, settings):
        latent_pixels = math.prod(shapes.latents(work))
        video_bytes = decoded_bytes(shapes.geometry, latent_pixels, problem.dtype.itemsize)
        if method.tile is not None or method.peak_bytes + video_bytes > room.usable:
            reason = STREAMS_TO_FIT
    return passed_over(choice, reason) if reason else choice.route


def _decode_problem(
    shapes: PipelineShapes,
    settings: Settings,
    work: RequestSize,
    method: TilingMethod,
    batch: int,
    device_type: str,
) -> Problem:
    """Returns the problem that a run will offer to the kernels: a whole batch, or one tile."""
    vae: Any = shapes.vae
    adapter = adapter_of(vae)
    frames, height, width = shapes.latents(work)
    if isinstance(adapter, TrainedTilesAdapter):
        tile_size = adapter.tile_latents(settings.vae_tiling)
        frames, height, width = map(min, (frames, height, width), tile_size)
    elif method.tile is not None and method.bands is None:
        tile = method.tile // shapes.geometry.spatial
        height, width = min(height, tile), min(width, tile)

    decoder = getattr(vae, "decoder", vae)
    config = getattr(vae, "config", None)
    channels = getattr(config, "latent_channels", None) or getattr(config, "z_dim", 0)
    features = {"video"} if shapes.geometry.temporal > 1 else set()
    convolutions = (m for m in decoder.modules() if isinstance(m, _CONVOLUTIONS))
    first_convolution = next(convolutions, None)
    if isinstance(first_convolution, nn.Conv1d):
        features = {"audio"}
        frames, height, width = 1, 1, work.width  # The size of audio is given in latents already.
    if first_convolution is not None and not channels:
        channels = first_convolution.in_channels
    shape = VaeShape(type(vae).__name__, batch, channels, frames, height, width)
    dtype = next(decoder.parameters()).dtype
    return Problem("vae_decode", device_type, dtype, frozenset(features), shape)


def _streams(shapes: PipelineShapes, settings: Settings) -> bool:
    """Returns whether the video will be decoded a few frames at a time."""
    can_stream = adapter_of(shapes.vae).streams_frames and not shapes.decodes_whole
    return settings.vae_tiling.tiles and can_stream
