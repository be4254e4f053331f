"""Reduces causal attention, spans and padding to one interval of keys for each query."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import AttentionShape, InputError, KeyIntervals

Spans = Sequence[Sequence[Sequence[int]]]


def check_spans(spans: Spans, shape: AttentionShape) -> Spans:
    """Returns the spans as integers, or raises if they do not suit a call of this shape."""
    try:
        samples = [_integer_pairs(sample_spans) for sample_spans in spans]
    except (TypeError, ValueError):
        raise InputError(
            "`full_attn_spans` needs a list of integer (start, end) pairs for each sample, "
            "such as [[(1, 4)]]."
        ) from None
    if samples == [[]]:  # One empty list stands for a whole batch with no spans.
        return samples
    if len(samples) != shape.batch:
        raise InputError(
            f"`full_attn_spans` has {len(samples)} lists for a batch of {shape.batch}. "
            "Give one for each sample; an empty one is causal."
        )
    for sample, sample_spans in enumerate(samples):
        previous_end = 0
        for start, end in sample_spans:
            if not previous_end <= start <= end <= shape.keys:
                raise InputError(
                    f"`full_attn_spans` has [{start}, {end}) for sample {sample}. Spans must be "
                    f"sorted, disjoint and within the {shape.keys} keys."
                )
            previous_end = end
    return samples


def _integer_pairs(pairs: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    return [(operator.index(start), operator.index(end)) for start, end in pairs]


def key_intervals(
    shape: AttentionShape, causal: bool, spans: Spans | None, device: torch.device
) -> KeyIntervals:
    """Returns the keys that each query sees, as if none were padding."""
    stop = torch.full((shape.batch, shape.queries), shape.keys, dtype=torch.int32, device=device)
    if causal:
        offset = shape.keys - shape.queries
        stop[:] = torch.arange(offset + 1, shape.keys + 1, device=device).clamp(min=0)
        for sample, sample_spans in enumerate(spans or ()):
            for start, end in sample_spans:
                stop[sample, max(start - offset, 0) : max(end - offset, 0)].fill_(end)
    return KeyIntervals(torch.zeros_like(stop), stop)


def kept_first(key: Tensor, value: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Moves the kept keys to the front, so that padding anywhere leaves intervals whole."""
    order = torch.argsort((~keep).int(), dim=1, stable=True)
    samples = torch.arange(len(keep), device=keep.device)[:, None]
    return key[samples, order], value[samples, order]


def without_padding(intervals: KeyIntervals, keep: Tensor) -> KeyIntervals:
    """Returns the same intervals, as they are once `kept_first` has moved the keys."""
    kept_before = functional.pad(keep.cumsum(1, dtype=torch.int32), (1, 0))
    start, stop = (kept_before.gather(1, x.long()) for x in (intervals.start, intervals.stop))
    return KeyIntervals(start, stop)
