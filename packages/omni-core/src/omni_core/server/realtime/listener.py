"""The input buffer, and where turns start and stop in it. All is counted in the sound's own time,
in fixed frames, so how it was cut into appends makes no difference."""

import math
from dataclasses import dataclass

from omni_core.api import Audio
from omni_core.server.realtime.events import TurnDetection
from omni_core.server.realtime.formats import Format
from omni_core.server.realtime.silero import FRAME_MS, Silero

_ONSET_FRAMES = 3  # A click is shorter.
_HYSTERESIS = 0.7  # Speech goes on while its chance is over this share of the threshold.
_KEPT_MS = 10_000  # Of sound with no speech, for the padding or a commit by hand.


@dataclass(frozen=True)
class Started:
    ms: int


@dataclass(frozen=True)
class Stopped:
    ms: int
    audio: Audio


class Listener:
    def __init__(self, form: Format, longest: int, seconds: float = math.inf) -> None:
        """A turn that reaches `longest` bytes, or `seconds`, is ended there."""
        self.format, self.held = form, bytearray()
        self._most_bytes, self._most_seconds, self._model = longest, seconds, Silero()
        self._origin_ms = 0.0
        self._judged = 0
        """Bytes of `held`. While someone speaks, the turn starts at its start."""
        self._is_speaking, self._run = False, 0
        """How many frames in a row have disagreed with that."""

    def feed(self, data: bytes, vad: TurnDetection | None) -> tuple[Audio, list[Started | Stopped]]:
        """Blocks. Also gives the samples that this data completes."""
        before = self._whole()
        self.held += data
        fresh, marks = self.format.audio(self.held[before : self._whole()]), []
        size = FRAME_MS * self.format.bytes_per_ms
        if vad is None:
            self._judged, self._is_speaking, self._run = self._whole(), False, 0
        while vad and self._judged + size <= len(self.held):
            frame = self.format.decode(self.held[self._judged : self._judged + size])
            self._judged += size
            if mark := self._judge(self._model.chance_of_speech(frame), vad):
                marks.append(mark)
        return fresh, marks

    def commit(self) -> Audio:
        self._is_speaking, self._run = False, 0
        return self.format.audio(self._take(self._whole()))

    def clear(self) -> None:
        self.commit()
        self.held.clear()

    def forget(self) -> None:
        """Keeps only the latest sound, unless someone is speaking."""
        if not self._is_speaking:
            self._keep(min(_KEPT_MS, self._longest // 2 // self.format.bytes_per_ms))

    def _judge(self, chance: float, vad: TurnDetection) -> Started | Stopped | None:
        if self._is_speaking:
            self._run = self._run + 1 if chance < vad.threshold * _HYSTERESIS else 0
            is_over = self._run * FRAME_MS >= max(vad.silence_duration_ms, 1)
            if not is_over and self._judged < self._longest:
                return None
            self._is_speaking, self._run = False, 0
            audio = self.format.audio(self._take(self._judged))
            return Stopped(round(self._origin_ms), audio)
        self._run = self._run + 1 if chance >= vad.threshold else 0
        if self._run < _ONSET_FRAMES:
            self.forget()
            return None
        self._keep(self._run * FRAME_MS + vad.prefix_padding_ms)
        self._is_speaking, self._run = True, 0
        return Started(round(self._origin_ms))

    @property
    def _longest(self) -> int:
        return int(min(self._most_bytes, self._most_seconds * 1000 * self.format.bytes_per_ms))

    def _whole(self) -> int:
        return len(self.held) - len(self.held) % self.format.width

    def _keep(self, ms: int) -> None:
        self._take(max(self._judged - ms * self.format.bytes_per_ms, 0))

    def _take(self, count: int) -> bytearray:
        taken = self.held[:count]
        del self.held[:count]
        self._judged = max(self._judged - count, 0)
        self._origin_ms += count / self.format.bytes_per_ms
        return taken
