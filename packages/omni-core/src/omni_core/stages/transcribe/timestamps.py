"""Finds when words were said, from Whisper's timestamp tokens and from the silences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_core.media.samples import Samples

# Times are in Whisper's steps of 20 ms.
_STEPS_PER_SECOND = 50
_WINDOW_STEPS = 30 * _STEPS_PER_SECOND
_LEADING_SILENCE_STEPS = 25
_PAUSE_STEPS = 100
_MARGIN_STEPS = 5  # This much of a silence is kept beside the sound.
_SILENT_AMPLITUDE = 1e-4


class Span(NamedTuple):
    """A Span is the text tokens between two timestamps, which are in steps of 20 ms."""

    start: int
    tokens: list[int]
    end: int


def spans_of(
    tokens: Sequence[int], first_timestamp: int, is_cut: bool = False
) -> tuple[list[Span], int | None]:
    """Splits Whisper's output at its timestamps. `first_timestamp` is the token for time 0.

    It also returns the time from which the sound must be transcribed again, if the tokens stop
    inside a span or were cut off at Whisper's limit.
    """
    spans: list[Span] = []
    text_tokens: list[int] = []
    start = 0
    is_open = False  # Whether a timestamp has begun a span that no other has closed.
    for token in tokens:
        if token < first_timestamp:
            text_tokens.append(token)
            continue
        time = token - first_timestamp
        is_open = not text_tokens
        if text_tokens:
            spans.append(Span(start, text_tokens, time))
            text_tokens = []
        start = time
    if spans and (is_open or text_tokens or is_cut):
        return spans, max(spans[-1].end, 1)
    if text_tokens:
        return [Span(start, text_tokens, _WINDOW_STEPS)], None
    return spans, None


def is_silent(sound: Samples) -> bool:
    """Returns whether a sound is empty, or all but constant."""
    return not len(sound) or bool(np.ptp(sound) < _SILENT_AMPLITUDE)


def sounding_stretches(sound: Samples, rate: int) -> list[tuple[int, int]]:
    """Returns the ranges of samples that remain once long silences are taken out.

    A silence is long if it lasts 0.5 s at the start, or 2 s later on.
    """
    step = rate // _STEPS_PER_SECOND
    starts = range(0, len(sound), step)
    sounding = np.flatnonzero([not is_silent(sound[start : start + step]) for start in starts])
    if not len(sounding):
        return []
    after_pauses = np.flatnonzero(np.diff(sounding) > _PAUSE_STEPS) + 1
    stretches = []
    for steps in np.split(sounding, after_pauses):
        first = int(steps[0])
        end = int(steps[-1]) + 1
        first = 0 if first < _LEADING_SILENCE_STEPS else first - _MARGIN_STEPS
        end = len(starts) if len(starts) - end < _PAUSE_STEPS else end + _MARGIN_STEPS
        stretches.append((first * step, min(end * step, len(sound))))
    return stretches
