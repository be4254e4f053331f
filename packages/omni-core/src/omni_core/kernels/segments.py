"""Cuts a call into segments, for a kernel that knows only full and causal attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_core.api import Attention, Limits, Packing
from omni_core.kernels.layout import laid_out
from omni_core.kernels.reference import open_blind_rows

_MAX_PACKED = 512


class Segment(NamedTuple):
    """Queries [first, last) see keys [0, keys): all of them, or causally from the bottom right."""

    first: int
    last: int
    keys: int
    causal: bool


def cut(stops: np.ndarray) -> tuple[Segment, ...]:
    """One sample's segments, given where each query's keys stop. Blind rows are in none."""
    steps = np.diff(stops)
    run_ends = np.append(np.flatnonzero(np.diff(steps)) + 2, len(stops))
    segments, first = [], int(np.count_nonzero(stops == 0))  # Stops never fall.
    while first < len(stops):
        step = steps[first] if first < len(steps) else None
        last = first + 1
        if step in (0, 1):
            last = int(run_ends[np.searchsorted(run_ends, first + 2)])
        segments.append(Segment(first, last, int(stops[last - 1]), bool(step == 1)))
        first = last
    return tuple(segments)


def run(function: Callable[[Attention], Tensor], limits: Limits, call: Attention) -> Tensor:
    if call.mask is not None:
        mask, blind = open_blind_rows(call.mask)
        return function(replace(call, mask=mask)).masked_fill(blind.transpose(1, 2), 0.0)
    if call.intervals is None:
        return function(call)

    def launch(tensors: Sequence[Tensor], causal: bool, packing: Packing | None = None) -> Tensor:
        query, key, value = (laid_out(x, limits) for x in tensors)
        return function(
            Attention(
                query=query, key=key, value=value, scale=call.scale, causal=causal, packing=packing
            )
        )

    def views(samples: slice, segment: Segment) -> tuple[Tensor, Tensor, Tensor]:
        rows, keys = slice(segment.first, segment.last), slice(segment.keys)
        return call.query[samples, rows], call.key[samples, keys], call.value[samples, keys]

    plans = [cut(stops) for stops in call.intervals.stop.numpy()]
    output = call.query.new_empty(*call.query.shape[:3], call.value.shape[3])
    for group in _launches(plans, limits.packed):
        causal = group[0][1].causal
        parts = [views(*member) for member in group]
        if len(group) == 1:
            results: Sequence[Tensor] = [launch(parts[0], causal)]
            if results[0].shape == output.shape:
                return results[0]
        else:
            queries, keys = ([part[i].shape[1] for part in parts] for i in (0, 1))
            joined = [torch.cat(tensors, dim=1) for tensors in zip(*parts, strict=True)]
            packing = _packing(queries, keys, output.device)
            results = launch(joined, causal, packing).split(queries, dim=1)
        for (samples, segment), result in zip(group, results, strict=True):
            output[samples, segment.first : segment.last] = result
    for sample, plan in enumerate(plans):
        if blind_rows := plan[0].first if plan else output.shape[1]:
            output[sample, :blind_rows] = 0.0
    return output


def _launches(
    plans: list[tuple[Segment, ...]], packed: bool
) -> Iterator[list[tuple[slice, Segment]]]:
    """A launch takes at most one segment of each sample, so it copies each key at most once."""
    if len(set(plans)) == 1:
        yield from ([(slice(None), segment)] for segment in plans[0])
        return
    size = _MAX_PACKED if packed else 1
    for causal in (False, True):
        alike = [[segment for segment in plan if segment.causal == causal] for plan in plans]
        for layer in zip_longest(*alike):
            members = [(slice(i, i + 1), segment) for i, segment in enumerate(layer) if segment]
            yield from (members[first : first + size] for first in range(0, len(members), size))


def _packing(queries: list[int], keys: list[int], device: torch.device) -> Packing:
    query_ends, key_ends = tuple(accumulate(queries)), tuple(accumulate(keys))
    query_offsets, key_offsets = (
        torch.tensor((0, *ends), dtype=torch.int32, device=device)
        for ends in (query_ends, key_ends)
    )
    return Packing(
        query_ends=query_ends,
        key_ends=key_ends,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        longest_query=max(queries),
        longest_key=max(keys),
    )
