"""Buffers the user's audio, and finds where turns start and stop in it.

Everything is counted in the audio's own time, in fixed frames, so how the client cut it into
appends makes no difference.
"""

import math
from dataclasses import dataclass

from omni_core.api import Audio
from omni_core.media.silero import FRAME_MS, Silero
from omni_core.server.realtime.events import TurnDetection
from omni_core.server.realtime.formats import WireFormat

_ONSET_FRAMES = 3  # A click is shorter.
_HYSTERESIS = 0.7  # Speech goes on while its probability is over this share of the threshold.
_KEPT_MS = 10_000  # How much audio with no speech is kept, for prefix padding or a manual commit.


@dataclass(frozen=True)
class SpeechStarted:
    """SpeechStarted marks the start of a turn, in milliseconds of the session's audio."""

    ms: int


@dataclass(frozen=True)
class SpeechStopped:
    """SpeechStopped marks the end of a turn, and carries the turn's audio."""

    ms: int
    audio: Audio


class InputBuffer:
    """An InputBuffer holds the audio that is not yet committed, and detects speech in it."""

    def __init__(
        self, wire_format: WireFormat, max_turn_bytes: int, max_turn_seconds: float = math.inf
    ) -> None:
        """A turn that reaches either limit is ended there."""
        self.format = wire_format
        self.data = bytearray()
        """While someone speaks, this begins where their turn does."""
        self._max_turn_bytes = max_turn_bytes
        self._max_turn_seconds = max_turn_seconds
        self._model = Silero()
        self._origin_ms = 0.0
        """The time in the session at which `data` begins."""
        self._analysed_bytes = 0
        self._is_speaking = False
        self._contrary_frames = 0
        """How many frames in a row have disagreed with `_is_speaking`."""

    def feed(
        self, data: bytes, vad: TurnDetection | None
    ) -> tuple[Audio, list[SpeechStarted | SpeechStopped]]:
        """Appends data, and returns the samples it completes and the marks found. It blocks."""
        start = self._whole_sample_bytes()
        self.data += data
        new_audio = self.format.audio(self.data[start : self._whole_sample_bytes()])
        if vad is None:
            self._analysed_bytes = self._whole_sample_bytes()
            self._set_speaking(False)
            return new_audio, []
        marks: list[SpeechStarted | SpeechStopped] = []
        frame_bytes = FRAME_MS * self.format.bytes_per_ms
        while self._analysed_bytes + frame_bytes <= len(self.data):
            frame = self.data[self._analysed_bytes : self._analysed_bytes + frame_bytes]
            self._analysed_bytes += frame_bytes
            probability = self._model.speech_probability(self.format.decode(frame))
            detect = self._detect_stop if self._is_speaking else self._detect_start
            if mark := detect(probability, vad):
                marks.append(mark)
        return new_audio, marks

    def commit(self) -> Audio:
        """Ends the turn now, and returns all the whole samples in the buffer."""
        self._set_speaking(False)
        return self.format.audio(self._take(self._whole_sample_bytes()))

    def clear(self) -> None:
        """Discards everything, including a partial sample."""
        self.commit()
        self.data.clear()

    def trim(self) -> None:
        """Keeps only the latest audio, unless someone is speaking."""
        if not self._is_speaking:
            self._keep_last(min(_KEPT_MS, self._turn_limit_bytes // 2 // self.format.bytes_per_ms))

    def _detect_start(self, probability: float, vad: TurnDetection) -> SpeechStarted | None:
        is_speech = probability >= vad.threshold
        self._contrary_frames = self._contrary_frames + 1 if is_speech else 0
        if self._contrary_frames < _ONSET_FRAMES:
            self.trim()
            return None
        self._keep_last(self._contrary_frames * FRAME_MS + vad.prefix_padding_ms)
        self._set_speaking(True)
        return SpeechStarted(round(self._origin_ms))

    def _detect_stop(self, probability: float, vad: TurnDetection) -> SpeechStopped | None:
        is_silent = probability < vad.threshold * _HYSTERESIS
        self._contrary_frames = self._contrary_frames + 1 if is_silent else 0
        is_over = self._contrary_frames * FRAME_MS >= max(vad.silence_duration_ms, 1)
        if not is_over and self._analysed_bytes < self._turn_limit_bytes:
            return None
        self._set_speaking(False)
        audio = self.format.audio(self._take(self._analysed_bytes))
        return SpeechStopped(round(self._origin_ms), audio)

    def _set_speaking(self, is_speaking: bool) -> None:
        self._is_speaking = is_speaking
        self._contrary_frames = 0

    @property
    def _turn_limit_bytes(self) -> int:
        """Returns the most bytes in a turn, which depends on the current format."""
        by_duration = self._max_turn_seconds * 1000 * self.format.bytes_per_ms
        return int(min(self._max_turn_bytes, by_duration))

    def _whole_sample_bytes(self) -> int:
        return len(self.data) - len(self.data) % self.format.width

    def _keep_last(self, ms: int) -> None:
        self._take(max(self._analysed_bytes - ms * self.format.bytes_per_ms, 0))

    def _take(self, count: int) -> bytearray:
        taken = self.data[:count]
        del self.data[:count]
        self._analysed_bytes = max(self._analysed_bytes - count, 0)
        self._origin_ms += count / self.format.bytes_per_ms
        return taken
