"""Packs a recording's speech into the windows that Whisper takes, and leaves out long pauses."""

from collections.abc import Callable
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


class WindowCutter:
    """A WindowCutter takes a recording as it is read, and gives windows that end in pauses."""

    def __init__(self, detect: Detect, length: int, frames_at_once: int) -> None:
        """A window has up to `length` frames. `detect` is given `frames_at_once` each time."""
        self._detect = detect
        self._length = length
        self._samples_at_once = frames_at_once * FRAME_SAMPLES
        self._unframed = np.zeros(0, np.float32)
        self._frame_count = 0
        no_frames = self._unframed.reshape(0, FRAME_SAMPLES)
        self._pending = Window(no_frames, np.zeros(0, np.bool_), np.zeros(0, np.int64))

    def feed(self, samples: Samples) -> list[Window]:
        """Takes the next samples, and returns the windows that are now complete."""
        self._unframed = np.concatenate([self._unframed, samples])
        windows = []
        while len(self._unframed) >= self._samples_at_once:
            framed, self._unframed = np.split(self._unframed, [self._samples_at_once])
            self._add(framed)
            windows += self._cut_down_to(self._length + 2 * _MARGIN)
            speech = self._pending.places[self._pending.is_speech]
            # After so long a pause, the text should not wait for more speech to fill its window.
            if len(speech) and self._frame_count - speech[-1] > self._length:
                rest = self._pending[-_MARGIN:]
                windows += self._flush()
                self._pending = rest
        return windows

    def finish(self) -> list[Window]:
        """Returns the remaining windows, once the recording has ended."""
        if len(self._unframed):
            self._add(np.pad(self._unframed, (0, -len(self._unframed) % FRAME_SAMPLES)))
        return self._flush() if self._pending.is_speech.any() else []

    def _add(self, samples: Samples) -> None:
        frames = samples.reshape(-1, FRAME_SAMPLES)
        places = self._frame_count + np.arange(len(frames))
        self._frame_count += len(frames)
        pending = self._pending + Window(frames, self._detect(frames), places)
        is_kept = _is_near_speech(pending)
        is_kept[-_MARGIN:] = True  # Speech may follow them.
        self._pending = pending[is_kept]

    def _flush(self) -> list[Window]:
        self._pending = self._pending[_is_near_speech(self._pending)]
        windows = self._cut_down_to(self._length)
        return [*windows, self._pending] if self._pending.is_speech.any() else windows

    def _cut_down_to(self, most_frames: int) -> list[Window]:
        windows = []
        while len(self._pending) > most_frames:
            cut = self._pending.best_cut(2 * self._length // 3, self._length)
            windows.append(self._pending[:cut])
            self._pending = self._pending[cut:]
        return windows


def _is_near_speech(window: Window) -> NDArray[np.bool_]:
    nearby = np.convolve(window.is_speech, np.ones(2 * _MARGIN + 1))
    is_near: NDArray[np.bool_] = nearby[_MARGIN:-_MARGIN] > 0
    return is_near
