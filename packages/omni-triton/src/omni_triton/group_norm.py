"""GroupNorm and SiLU, channels first or last.

A picture has too few groups to fill a GPU, so the sums are split by channel and by pixels. They are
taken about each channel's first pixel, so that a large mean does not cancel the variance.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import GroupNormSilu
from omni_triton.launch import REMEMBERED_SHAPES, TILE, PreparedLaunch, blocks, power_of_two

_PROGRAMS = 1024  # A few for each multiprocessor.


class _Launches(NamedTuple):
    sum: PreparedLaunch
    affine: PreparedLaunch
    apply: PreparedLaunch
    sums_size: int
    """In elements: [batch, splits, 2, channels]."""
    affine_size: int
    """In elements: [batch, 3, channels]."""


def group_norm_silu(call: GroupNormSilu) -> Tensor:
    """Runs GroupNorm and SiLU in three launches: partial sums, statistics, and the output."""
    x, norm = call.input, call.norm
    channels_last = not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
    if not channels_last:
        x = x.contiguous()
    parameter_strides = _sample_and_channel(norm.weight) + _sample_and_channel(norm.bias)
    launches = _prepare(x.shape, channels_last, norm.groups, norm.epsilon, parameter_strides)
    sums = x.new_empty(launches.sums_size, dtype=torch.float32)
    affine = sums.new_empty(launches.affine_size)
    output = torch.empty_like(x, dtype=call.dtype)
    launches.sum(sums, x)
    launches.affine(affine, sums, x, norm.weight, norm.bias)
    launches.apply(output, x, affine)
    return output


def _sample_and_channel(values: Tensor | None) -> tuple[int, ...]:
    """Returns the strides of a weight or a bias, which all samples may share."""
    if values is None:
        return 0, 0
    strides = values.stride()
    return (0, strides[-1]) if len(strides) == 1 or len(values) == 1 else strides


@lru_cache(REMEMBERED_SHAPES)
def _prepare(
    shape: torch.Size,
    channels_last: bool,
    groups: int,
    epsilon: float,
    parameter_strides: tuple[int, ...],
) -> _Launches:
    batch, channels, height, width = shape
    pixels = height * width
    if channels_last:
        strides = (1, channels)
        channel_block = min(power_of_two(channels), 128)
        pixel_block = min(power_of_two(pixels), TILE // channel_block)
    else:
        strides = (pixels, 1)
        pixel_block = min(power_of_two(pixels), 1024)
        channel_block = min(power_of_two(channels), TILE // pixel_block)
    tile = {"CHANNELS": channel_block, "PIXELS": pixel_block, "num_warps": 8}
    channel_blocks, tiles = batch * blocks(channels, channel_block), blocks(pixels, pixel_block)
    splits = min(tiles, blocks(_PROGRAMS, channel_blocks))
    layout = (channels, pixels, *strides)
    group_size = channels // groups
    return _Launches(
        sum=PreparedLaunch(_sum, (channel_blocks * splits,), *layout, splits, **tile),
        affine=PreparedLaunch(
            _affine,
            (batch * groups,),
            *parameter_strides,
            *layout[:3],
            splits,
            epsilon,
            GROUP=group_size,
            PADDED=power_of_two(group_size),
            SPLITS=max(1, TILE // 4 // power_of_two(group_size)),
            num_warps=4,
        ),
        apply=PreparedLaunch(_apply, (channel_blocks * tiles,), *layout, tiles, **tile),
        sums_size=batch * splits * 2 * channels,
        affine_size=batch * 3 * channels,
    )


@triton.jit
def _locate(
    channels: tl.tensor, parts: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the program's sample, its part of the pixels, and its channels."""
    across = tl.cdiv(channels, CHANNELS)
    program = tl.program_id(0)
    channel = program % across * CHANNELS + tl.arange(0, CHANNELS)
    return (program // across // parts).to(tl.int64), program // across % parts, channel


@triton.jit
def _sum(
    sums: tl.tensor,
    source: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    channel_stride: tl.tensor,
    pixel_stride: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    sample, split, channel = _locate(channels, splits, CHANNELS)
    source += sample * channels * pixels + channel.to(tl.int64) * channel_stride
    pivot = tl.load(source, channel < channels, 0.0).to(tl.float32)
    total = tl.zeros([CHANNELS, PIXELS], tl.float32)
    squares = tl.zeros([CHANNELS, PIXELS], tl.float32)
    for first in range(split * PIXELS, pixels, splits * PIXELS):
        pixel = tl.multiple_of(first + tl.arange(0, PIXELS), PIXELS)[None, :]
        in_bounds = (channel[:, None] < channels) & (pixel < pixels)
        x = tl.load(source[:, None] + pixel.to(tl.int64) * pixel_stride, in_bounds, 0.0)
        offset = tl.where(in_bounds, x.to(tl.float32) - pivot[:, None], 0.0)
        total += offset
        squares += offset * offset
    sums += (sample * splits + split) * 2 * channels + channel
    tl.store(sums, tl.sum(total, 1), channel < channels)
    tl.store(sums + channels, tl.sum(squares, 1), channel < channels)


@triton.jit
def _affine(
    affine: tl.tensor,
    sums: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    weight_sample: tl.tensor,
    weight_channel: tl.tensor,
    bias_sample: tl.tensor,
    bias_channel: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    channel_stride: tl.tensor,
    splits: tl.tensor,
    epsilon: tl.tensor,
    GROUP: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Writes each channel's mean, scale and shift."""
    groups = channels // GROUP
    sample = (tl.program_id(0) // groups).to(tl.int64)
    channel = (tl.program_id(0) % groups * GROUP + tl.arange(0, PADDED)).to(tl.int64)
    in_bounds = tl.arange(0, PADDED) < GROUP
    total = tl.zeros([PADDED], tl.float32)
    squares = tl.zeros([PADDED], tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        parts = sums + (sample * splits + split) * 2 * channels + channel[None, :]
        total += tl.sum(tl.load(parts, (split < splits) & in_bounds[None, :], 0.0), 0)
        squares += tl.sum(tl.load(parts + channels, (split < splits) & in_bounds[None, :], 0.0), 0)
    pivot = tl.load(source + sample * channels * pixels + channel * channel_stride, in_bounds, 0.0)
    offset = total / pixels
    channel_mean = pivot.to(tl.float32) + offset
    mean = tl.sum(channel_mean) / GROUP
    deviation = tl.where(in_bounds, channel_mean - mean, 0.0)
    variance = (
        tl.sum(tl.maximum(squares / pixels - offset * offset, 0.0) + deviation * deviation) / GROUP
    )

    shift = tl.zeros([PADDED], tl.float32)
    scale = shift + tl.rsqrt(variance + epsilon)
    affine += sample * 3 * channels + channel
    tl.store(affine, shift + mean, in_bounds)
    if weight is not None:
        weight += sample * weight_sample + channel * weight_channel
        scale *= tl.load(weight, in_bounds, 0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + sample * bias_sample + channel * bias_channel, in_bounds, 0.0)
    tl.store(affine + channels, scale, in_bounds)
    tl.store(affine + 2 * channels, shift.to(tl.float32), in_bounds)


@triton.jit
def _apply(
    output: tl.tensor,
    source: tl.tensor,
    affine: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    channel_stride: tl.tensor,
    pixel_stride: tl.tensor,
    tiles: tl.tensor,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    sample, tile, channel = _locate(channels, tiles, CHANNELS)
    pixel = tile * PIXELS + tl.arange(0, PIXELS)[None, :]
    affine += sample * 3 * channels + channel
    mean = tl.load(affine, channel < channels, 0.0)[:, None]
    scale = tl.load(affine + channels, channel < channels, 0.0)[:, None]
    shift = tl.load(affine + 2 * channels, channel < channels, 0.0)[:, None]
    channel = channel[:, None]
    in_bounds = (channel < channels) & (pixel < pixels)
    offset = sample * channels * pixels
    offset += channel.to(tl.int64) * channel_stride + pixel.to(tl.int64) * pixel_stride
    x = (tl.load(source + offset, in_bounds, 0.0).to(tl.float32) - mean) * scale + shift
    tl.store(output + offset, (x * tl.sigmoid(x)).to(output.dtype.element_ty), in_bounds)
