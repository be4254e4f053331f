"""Packs a recording's speech into the windows that Whisper takes, and leaves out long pauses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from omni_core.media.samples import Samples
from omni_core.media.silero import FRAME_SAMPLES, SAMPLE_RATE

FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE

# These are in frames.
_MARGIN = 12
"""This much of a pause is kept on each side of the speech, since soft sounds may hide there."""
_SHORTEST_PAUSE = 4
_SENTENCE_PAUSE = 14
"""Any pause of this length is as good a place to cut as a longer one."""
_QUIET_STRETCH = 9

Detect = Callable[[Samples], NDArray[np.bool_]]
"""Returns which of a recording's next frames, [frames, samples], have speech."""


class Span(NamedTuple):
    """A Span is the frames from `start` up to `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class Window:
    """A Window is some frames of a recording, in order. Those of long pauses are missing."""

    frames: Samples
    """[frames, samples]"""
    is_speech: NDArray[np.bool_]
    places: NDArray[np.int64]
    """Each frame's number in the recording."""

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: slice | NDArray[np.bool_]) -> Self:
        return type(self)(self.frames[index], self.is_speech[index], self.places[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.frames, other.frames]),
            np.concatenate([self.is_speech, other.is_speech]),
            np.concatenate([self.places, other.places]),
        )

    @property
    def start(self) -> float:
        """When it starts, in seconds of the recording."""
        return int(self.places[0]) * FRAME_SECONDS

    @property
    def end(self) -> float:
        """When it ends, in seconds of the recording."""
        return (int(self.places[-1]) + 1) * FRAME_SECONDS

    def phrases(self) -> list[Span]:
        """Returns its stretches of speech between pauses. No frame is missing inside one."""
        speech = np.flatnonzero(self.is_speech)
        if not len(speech):
            return []
        after_pauses = np.flatnonzero(np.diff(self.places[speech]) > _SHORTEST_PAUSE) + 1
        return [Span(int(run[0]), int(run[-1]) + 1) for run in np.split(speech, after_pauses)]

    def best_cut(self, first: int, last: int) -> int:
        """Returns the frame in this range before which the window is best cut in two.

        That is in its longest pause, or if it has none, where it is quietest.
        """
        phrases = self.phrases()
        pauses = [
            (min(after.start - before.stop, _SENTENCE_PAUSE), (before.stop + after.start) // 2)
            for before, after in pairwise(phrases)
        ]
        if usable := [pause for pause in pauses if first <= pause[1] <= last]:
            return max(usable)[1]
        energies = np.convolve(self.frames.var(axis=1), np.ones(_QUIET_STRETCH), "same")
        return last - int(energies[first : last + 1][::-1].argmin())


def cut_windows(blocks: Iterable[Samples], detect: Detect, length: int) -> Iterator[Window]:
    """Yields the speech of a recording in windows of up to `length` frames, which end in pauses."""
    pending: Window | None = None
    place = 0
    for frames in _framed(blocks, length):
        latest = Window(frames, detect(frames), np.arange(place, place + len(frames)))
        place += len(frames)
        pending = latest if pending is None else pending + latest
        is_kept = _is_near_speech(pending)
        is_kept[-_MARGIN:] = True  # Speech may follow them.
        pending = pending[is_kept]
        while len(pending) > length + 2 * _MARGIN:
            cut = pending.best_cut(2 * length // 3, length)
            yield pending[:cut]
            pending = pending[cut:]
    if pending is None:
        return
    pending = pending[_is_near_speech(pending)]
    if len(pending) > length:
        cut = pending.best_cut(length // 2, length)
        yield pending[:cut]
        pending = pending[cut:]
    if pending.is_speech.any():
        yield pending


def _is_near_speech(window: Window) -> NDArray[np.bool_]:
    nearby = np.convolve(window.is_speech, np.ones(2 * _MARGIN + 1))
    is_near: NDArray[np.bool_] = nearby[_MARGIN:-_MARGIN] > 0
    return is_near


def _framed(blocks: Iterable[Samples], count: int) -> Iterator[Samples]:
    """Yields samples as [count frames, samples]. The last frame is filled with zeros."""
    size = count * FRAME_SAMPLES
    pending: list[Samples] = []
    samples = 0
    for block in blocks:
        pending.append(block)
        samples += len(block)
        while samples >= size:
            joined = np.concatenate(pending)
            yield joined[:size].reshape(count, FRAME_SAMPLES)
            pending = [joined[size:]]
            samples -= size
    if samples:
        padding = np.zeros(-samples % FRAME_SAMPLES, np.float32)
        yield np.concatenate([*pending, padding]).reshape(-1, FRAME_SAMPLES)
