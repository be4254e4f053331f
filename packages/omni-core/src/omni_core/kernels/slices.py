"""Cuts a call into slices that the reference can compute one at a time, in little memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import singledispatch
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import (
    Attention,
    BlockSparseAttention,
    Convolution,
    GroupNorm,
    GroupNormSilu,
    KeyIntervals,
    Linear,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
    VaeDecode,
    VaeEncode,
)
from omni_core.kernels.reference_block_sparse import QueryBlocks, select_heads

MIN_ELEMENTS = 2**16
"""A slice is no smaller than this, so a small call is not cut at all."""
_SHARE = 128  # The reference holds several float32 copies of a slice, which is 1/128 of the call.
_MIN_ROWS = 8

Index = tuple[slice, ...]


class Slicing(NamedTuple):
    """A Slicing covers a call's output with slices, each of which is the output of a small call."""

    cuts: Sequence[Sequence[slice]]
    """The ranges into which each of the output's leading dimensions is cut."""
    part: Callable[[Index], Any]
    """Returns the call whose output is `output[index]`."""

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The sizes that the output's leading dimensions must have."""
        return tuple(ranges[-1].stop for ranges in self.cuts)

    def every_slice(self) -> Iterator[Index]:
        """Yields slices that cover the whole output."""
        return product(*self.cuts)

    def ends_and_middle(self) -> Iterator[Index]:
        """Yields the slices that are first, in the middle or last along every dimension."""
        chosen = []
        for ranges in self.cuts:
            positions = sorted({0, len(ranges) // 2, len(ranges) - 1})
            chosen.append([ranges[position] for position in positions])
        return product(*chosen)


def slicing_of(call: object) -> Slicing | None:
    """Returns how to cut a call, or None if it is small or cannot be cut."""
    slicing = _slicing(call)
    is_cut = slicing is not None and any(len(ranges) > 1 for ranges in slicing.cuts)
    return slicing if is_cut else None


def _ranges(size: int, step: int) -> list[slice]:
    """Covers `size` with ranges of one length, of which the last overlaps the one before it."""
    step = min(max(step, 1), size)
    return [slice(start, start + step) for start in (*range(0, size - step, step), size - step)]


def _cuts(
    sizes: Sequence[int], row_elements: int, call_elements: int | None = None, min_rows: int = 1
) -> list[list[slice]]:
    """Cuts dimensions whose entries are rows, and keeps the inner ones whole where they fit."""
    if call_elements is None:
        call_elements = math.prod(sizes) * row_elements
    rows = max(max(MIN_ELEMENTS, call_elements // _SHARE) // row_elements, min_rows)
    cuts = []
    for size in reversed(sizes):
        cuts.append(_ranges(size, rows))
        rows //= size
    return cuts[::-1]


def _broadcast_part(x: Tensor, index: Index) -> Tensor:
    """Indexes a tensor whose dimensions of size one stand for every entry."""
    sizes = zip(x.shape, index, strict=False)
    return x[tuple(slice(None) if size == 1 else part for size, part in sizes)]


@singledispatch
def _slicing(call: object) -> Slicing | None:
    return None  # Paged attention writes to its cache, and its output is only one step's.


@_slicing.register
def _(call: RmsNormalization) -> Slicing:
    *rows, width = call.input.shape
    return Slicing(_cuts(rows, width), lambda index: replace(call, input=call.input[index]))


@_slicing.register
def _(call: SwiGlu) -> Slicing:
    *rows, width = call.input.shape
    return Slicing(
        _cuts(rows, width), lambda index: SwiGlu(input=call.input[index], gate=call.gate[index])
    )


@_slicing.register
def _(call: ScaledResidual) -> Slicing:
    def part(index: Index) -> ScaledResidual:
        x, scale, residual = call.input[index], call.scale[index], call.residual[index]
        return replace(call, input=x, scale=scale, residual=residual)

    *rows, width = call.input.shape
    return Slicing(_cuts(rows, width), part)


@_slicing.register
def _(call: Rope) -> Slicing:
    def part(index: Index) -> Rope:
        cos, sin = _broadcast_part(call.cos, index), _broadcast_part(call.sin, index)
        return replace(call, input=call.input[index], cos=cos, sin=sin)

    batch, length, heads, dim = call.input.shape
    return Slicing(_cuts((batch, length), heads * dim), part)


@_slicing.register
def _(call: GroupNormSilu) -> Slicing:
    """Cuts between groups, since each has its own statistics."""
    batch, channels, height, width = call.input.shape
    norm = call.norm
    group_size = channels // norm.groups

    def part(index: Index) -> GroupNormSilu:
        x = call.input[index]
        weight, bias = (
            None if values is None else values.expand(batch, channels)[index]
            for values in (norm.weight, norm.bias)
        )
        groups = x.shape[1] // group_size
        return replace(call, input=x, norm=replace(norm, groups=groups, weight=weight, bias=bias))

    samples, groups = _cuts((batch, norm.groups), group_size * height * width)
    channel_ranges = [slice(run.start * group_size, run.stop * group_size) for run in groups]
    return Slicing([samples, channel_ranges], part)


@_slicing.register
def _(call: Linear) -> Slicing:
    rows, inputs = call.input.shape

    def part(index: Index) -> Linear:
        (chosen,) = index
        positions = torch.arange(chosen.start, chosen.stop, device=call.input.device)

        def by_row(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[positions // (rows // len(values))]

        norm = call.norm
        if norm is not None:
            norm = replace(norm, scale=by_row(norm.scale), shift=by_row(norm.shift))
        residual = None if call.residual is None else call.residual[chosen]
        return replace(
            call, input=call.input[chosen], norm=norm, gate=by_row(call.gate), residual=residual
        )

    return Slicing(_cuts((rows,), max(inputs, call.output_features), min_rows=_MIN_ROWS), part)


@_slicing.register
def _(call: Attention) -> Slicing:
    """Cuts the samples and the queries. Every slice has all of the heads."""
    batch, queries, heads, _ = call.query.shape
    keys, device = call.key.shape[1], call.query.device

    def part(index: Index) -> Attention:
        samples, rows = index
        query, seen = call.query[index], keys
        intervals = None
        if call.intervals is not None:
            start, stop = call.intervals.start[index], call.intervals.stop[index]
            seen = max(int(stop.max()), 1)  # For a segment kernel, padding is not zeroed.
            intervals = KeyIntervals(start.to(device), stop.to(device))
        elif call.causal:
            stop = torch.arange(rows.start, rows.stop, device=device) + (keys - queries + 1)
            stop = stop.expand(len(query), -1)
            intervals = KeyIntervals(torch.zeros_like(stop), stop)
        mask = call.mask
        if mask is not None:
            mask = _broadcast_part(mask, (samples, slice(None), rows, slice(seen)))
        key, value = call.key[samples, :seen], call.value[samples, :seen]
        return Attention(
            query=query, key=key, value=value, scale=call.scale, intervals=intervals, mask=mask
        )

    output_row = heads * call.value.shape[3]
    elements = batch * queries * output_row
    samples, rows = _cuts((batch, queries), max(keys, output_row), elements, _MIN_ROWS)
    if call.intervals is not None and call.intervals.stop.device != device:
        samples = _ranges(batch, 1)  # Each sample's padding starts at another key.
    return Slicing([samples, rows], part)


@_slicing.register
def _(call: BlockSparseAttention) -> Slicing:
    """Cuts the samples, the heads and the blocks of queries. Every slice has all of the keys."""
    shape, size = call.shape, call.block_size

    def part(index: Index) -> QueryBlocks:
        samples, slots, heads = index
        blocks = range(slots.start // size, slots.stop // size)
        return QueryBlocks(select_heads(call, samples, heads), blocks)

    # A slice does not grow with the call, since the keys that it gathers already do.
    sizes = (shape.batch, shape.heads, shape.blocks)
    samples, heads, blocks = _cuts(sizes, size * shape.head_dim, call_elements=0)
    slots = [slice(run.start * size, run.stop * size) for run in blocks]
    return Slicing([samples, slots, heads], part)


@_slicing.register
def _(call: Convolution) -> Slicing:
    """Cuts the samples, and bands of rows. Every slice has all of the channels and frames."""
    shape = call.shape
    left, right, top, bottom = call.padding
    height, zoom = call.input.shape[-2], 2 if call.upsample else 1

    def part(index: Index) -> Convolution:
        samples, rows = index[0], index[-1]
        # These count rows of the upsampled input, and may reach into the padding.
        first = rows.start * call.stride - top
        last = (rows.stop - 1) * call.stride + shape.filter[1] - top
        band = slice(max(first // zoom, 0), min(-(-last // zoom), height))
        x, norm = call.input[samples, ..., band, :], call.norm
        if isinstance(norm, GroupNorm):
            x, norm = _normalized_band(x, call.input, samples, norm), None
        sample_bias = call.sample_bias
        return replace(
            call,
            input=x,
            norm=norm,
            padding=(left, right, band.start * zoom - first, last - band.stop * zoom),
            history=None if call.history is None else call.history[samples, ..., band, :],
            sample_bias=None if sample_bias is None else _broadcast_part(sample_bias, (samples,)),
            residual=None if call.residual is None else call.residual[index],
        )

    row = max(shape.in_channels, shape.out_channels) * shape.frames * shape.out_width
    min_rows = _MIN_ROWS + top + bottom  # No band lies wholly in the padding.
    samples, rows = _cuts((shape.batch, shape.out_height), row, min_rows=min_rows)
    frames = [[slice(0, shape.frames)]] if call.input.ndim == 5 else []
    return Slicing([samples, [slice(0, shape.out_channels)], *frames, rows], part)


def _normalized_band(band: Tensor, whole: Tensor, samples: slice, norm: GroupNorm) -> Tensor:
    """Normalizes some rows of some samples, by the statistics of all of their rows."""
    wide = torch.promote_types(band.dtype, torch.float32)
    normalized = []
    groups = zip(band.chunk(norm.groups, 1), whole[samples].chunk(norm.groups, 1), strict=True)
    for rows, group in groups:
        variance, mean = torch.var_mean(group.to(wide), (1, 2, 3), correction=0, keepdim=True)
        normalized.append((rows - mean) * torch.rsqrt(variance + norm.epsilon))
    x = torch.cat(normalized, dim=1)
    if norm.weight is not None:
        x = x * norm.weight.expand(whole.shape[:2])[samples, :, None, None]
    if norm.bias is not None:
        x = x + norm.bias.expand(whole.shape[:2])[samples, :, None, None]
    return x.to(band.dtype)


@_slicing.register
def _(call: VaeDecode | VaeEncode) -> Slicing | None:
    """Cuts only the samples, since every pixel of one depends on all of its latents."""
    if call.conditioning:  # It may have a row for each sample, which `stock` passes on whole.
        return None
    return Slicing([_ranges(len(call.input), 1)], lambda index: with_input(call, call.input[index]))


def with_input(call: VaeDecode | VaeEncode, x: Tensor) -> VaeDecode | VaeEncode:
    """Returns the same VAE call, on other latents or pixels."""
    return replace(call, latents=x) if isinstance(call, VaeDecode) else replace(call, pixels=x)
