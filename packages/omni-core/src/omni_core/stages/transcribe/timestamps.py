"""Finds when words were said, from Whisper's timestamp tokens and from the silences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_core.media.samples import Samples

_WINDOW_END = 1500
_SILENCE = 1e-4
_STEPS_PER_SECOND = 50
_LEADING_STEPS, _PAUSE_STEPS, _MARGIN_STEPS = 25, 100, 5


class Span(NamedTuple):
    """Its times are in Whisper's steps of 20 ms."""

    first: int
    words: list[int]
    last: int


def spans_of(
    tokens: Sequence[int], zero: int, is_cut: bool = False
) -> tuple[list[Span], int | None]:
    """The segments, whose words each lie between two timestamps. `zero` is the token of time 0.

    Also gives the time from which the sound must be heard again, if the tokens stop inside a
    segment or were cut off at Whisper's limit.
    """
    spans: list[Span] = []
    words: list[int] = []
    first, is_open = 0, False
    for token in tokens:
        if token < zero:
            words.append(token)
        elif words:
            spans.append(Span(first, words, token - zero))
            first, words, is_open = token - zero, [], False
        else:
            first, is_open = token - zero, True
    if spans and (is_open or words or is_cut):
        return spans, max(spans[-1].last, 1)
    return ([Span(first, words, _WINDOW_END)] if words else spans), None


def is_silent(sound: Samples) -> bool:
    return not len(sound) or bool(np.ptp(sound) < _SILENCE)


def sounding_stretches(sound: Samples, rate: int) -> list[tuple[int, int]]:
    """The ranges of samples left without a silence of 0.5 s at the start, or of 2 s later on."""
    step = rate // _STEPS_PER_SECOND
    starts = range(0, len(sound), step)
    sounding = np.flatnonzero([not is_silent(sound[start : start + step]) for start in starts])
    if not len(sounding):
        return []
    stretches = []
    for steps in np.split(sounding, np.flatnonzero(np.diff(sounding) > _PAUSE_STEPS) + 1):
        first, last = int(steps[0]), int(steps[-1]) + 1
        first = 0 if first < _LEADING_STEPS else first - _MARGIN_STEPS
        last = len(starts) if len(starts) - last < _PAUSE_STEPS else last + _MARGIN_STEPS
        stretches.append((first * step, min(last * step, len(sound))))
    return stretches
