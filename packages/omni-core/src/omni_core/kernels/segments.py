"""Cuts an attention call into segments, for a kernel that knows only full and causal attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_core.api import Attention, Limits, Packing
from omni_core.api.graphs import is_capturing
from omni_core.kernels.layout import laid_out
from omni_core.kernels.reference import open_blind_rows

_MAX_PACKED = 512
_REMEMBERED_PACKINGS = 64


class QuerySegment(NamedTuple):
    """Queries [first, last) see keys [0, keys): all of them, or causally from the bottom right."""

    first: int
    last: int
    keys: int
    causal: bool


_Launch = list[tuple[slice, QuerySegment]]
"""The segments that one call of the kernel computes, each with the samples that it is for."""


def cut(stops: np.ndarray) -> tuple[QuerySegment, ...]:
    """Returns one sample's segments, given where each query's keys stop.

    In a full segment the stops stay level, and in a causal one they rise by one. A query that sees
    no key is in no segment.
    """
    rises = np.diff(stops)
    # Where each run of queries with equal rises ends, exclusive.
    run_ends = np.append(np.flatnonzero(np.diff(rises)) + 2, len(stops))
    segments = []
    first = int(np.count_nonzero(stops == 0))  # Stops never fall, so the blind queries come first.
    while first < len(stops):
        rise = rises[first] if first < len(rises) else None
        last = first + 1
        if rise in (0, 1):
            last = int(run_ends[np.searchsorted(run_ends, first + 2)])
        segments.append(QuerySegment(first, last, int(stops[last - 1]), causal=bool(rise == 1)))
        first = last
    return tuple(segments)


def run(function: Callable[[Attention], Tensor], limits: Limits, call: Attention) -> Tensor:
    """Runs any attention call on a segment kernel, in as few launches as it can."""
    if call.mask is not None:
        mask, blind = open_blind_rows(call.mask)
        return function(replace(call, mask=mask)).masked_fill(blind.transpose(1, 2), 0.0)
    if call.intervals is None:
        return function(call)

    by_sample = [cut(stops) for stops in call.intervals.stop.numpy()]
    output = call.query.new_empty(*call.query.shape[:3], call.value.shape[3])
    for launch in _launches(by_sample, limits.packed):
        results = _run_launch(function, limits, call, launch)
        if len(launch) == 1 and results[0].shape == output.shape:
            return results[0]
        for (samples, segment), result in zip(launch, results, strict=True):
            output[samples, segment.first : segment.last] = result
    for sample, segments in enumerate(by_sample):
        blind_rows = segments[0].first if segments else output.shape[1]
        if blind_rows:
            output[sample, :blind_rows] = 0.0
    return output


def _launches(by_sample: list[tuple[QuerySegment, ...]], packed: bool) -> Iterator[_Launch]:
    """Yields launches with at most one segment of each sample, so that no key is copied twice."""
    if len(set(by_sample)) == 1:
        for segment in by_sample[0]:
            yield [(slice(None), segment)]
        return
    size = _MAX_PACKED if packed else 1
    for causal in (False, True):
        alike = [[s for s in segments if s.causal == causal] for segments in by_sample]
        for one_of_each in zip_longest(*alike):
            members = [
                (slice(sample, sample + 1), segment)
                for sample, segment in enumerate(one_of_each)
                if segment is not None
            ]
            for first in range(0, len(members), size):
                yield members[first : first + size]


def _run_launch(
    function: Callable[[Attention], Tensor], limits: Limits, call: Attention, launch: _Launch
) -> Sequence[Tensor]:
    """Calls the kernel once, and returns the output of each of the launch's segments."""
    queries = [call.query[samples, segment.first : segment.last] for samples, segment in launch]
    keys = [call.key[samples, : segment.keys] for samples, segment in launch]
    values = [call.value[samples, : segment.keys] for samples, segment in launch]
    causal = launch[0][1].causal

    def attend(query: Tensor, key: Tensor, value: Tensor, packing: Packing | None) -> Tensor:
        return function(
            Attention(
                query=laid_out(query, limits),
                key=laid_out(key, limits),
                value=laid_out(value, limits),
                scale=call.scale,
                causal=causal,
                packing=packing,
            )
        )

    if len(launch) == 1:
        return [attend(queries[0], keys[0], values[0], None)]
    query_lengths = tuple(query.shape[1] for query in queries)
    device = call.query.device
    # A graph must not read offsets that may be forgotten, and so freed.
    make_packing = _packing if is_capturing(device.type) else _remembered_packing
    packing = make_packing(query_lengths, tuple(key.shape[1] for key in keys), device)
    output = attend(torch.cat(queries, 1), torch.cat(keys, 1), torch.cat(values, 1), packing)
    return torch.split(output, list(query_lengths), dim=1)


def _packing(
    query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], device: torch.device
) -> Packing:
    query_ends = tuple(accumulate(query_lengths))
    key_ends = tuple(accumulate(key_lengths))
    return Packing(
        query_ends=query_ends,
        key_ends=key_ends,
        query_offsets=torch.tensor((0, *query_ends), dtype=torch.int32, device=device),
        key_offsets=torch.tensor((0, *key_ends), dtype=torch.int32, device=device),
        longest_query=max(query_lengths),
        longest_key=max(key_lengths),
    )


# Copying the offsets waits for the device, and each layer and step of a request has the same ones.
_remembered_packing = lru_cache(maxsize=_REMEMBERED_PACKINGS)(_packing)
