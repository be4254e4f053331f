"""Emits a transcript as its windows are finished: segments, text, progress and notices."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from omni_core.api import Chunk, Notice, Progress, Segment, Text
from omni_core.media.samples import Samples
from omni_core.media.silero import SAMPLE_RATE
from omni_core.options.transcribe import TranscribeOptions
from omni_core.stages.transcribe.window_decoding import WindowTranscript
from omni_core.stages.transcribe.windows import Window

_LONG_RECORDING_SECONDS = 30
_AUDIBLE_PEAK = 0.05
_NO_SPEECH = Notice(
    code="no_speech",
    message="The voice detector found no speech in this recording. If it has singing or "
    "whispering, transcribe it again with the option `vad` set to false.",
)


class TranscriptWriter:
    """A TranscriptWriter makes the chunks of one request."""

    def __init__(
        self,
        emit: Callable[[Chunk], None],
        samples: int,
        options: TranscribeOptions,
    ) -> None:
        """Every one of the samples gets the same text."""
        self._emit = emit
        self._sample_count = samples
        self._options = options
        self._total = 0
        self._seconds_read = 0.0
        self._is_audible = False
        self._has_windows = False
        self._has_text = False
        self._is_cut = False

    def start(self, stated_seconds: float) -> None:
        """Begins to report progress, if the recording says that it is long."""
        if stated_seconds > _LONG_RECORDING_SECONDS:
            self._total = math.ceil(stated_seconds)
            self._report_progress(0)

    def measured(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Passes the recording on as it is read, and notes its length and whether it is audible."""
        for block in blocks:
            self.allow_cancelling()
            self._seconds_read += len(block) / SAMPLE_RATE
            self._is_audible = self._is_audible or block.max(initial=0) > _AUDIBLE_PEAK
            yield block

    def allow_cancelling(self) -> None:
        """Raises if the request has been cancelled."""
        self._emit(Chunk())

    def add(self, window: Window, transcript: WindowTranscript) -> None:
        """Emits what was said in the recording's next window."""
        self._has_windows = True
        if self._options.timestamps:
            for segment in transcript.segments:
                self._emit(_ending_by(segment, round(self._seconds_read, 3)))
        if transcript.is_cut:
            self._is_cut = True
            self._emit(_cut_notice(window))
        if transcript.segments:
            text = "".join(segment.text for segment in transcript.segments)
            tokens = tuple(token for segment in transcript.segments for token in segment.tokens)
            self._send(
                Text(sample=0, text=text if self._has_text else text.lstrip(), tokens=tokens)
            )
            self._has_text = True
        self._report_progress(int(window.end))

    def finish(self) -> None:
        """Ends the transcript."""
        if self._is_audible and not self._has_windows:
            self._emit(_NO_SPEECH)
        self._report_progress(self._total)
        self._send(Text(sample=0, text="", finish_reason="length" if self._is_cut else "stop"))

    def _send(self, text: Text) -> None:
        for sample in range(self._sample_count):
            self._emit(replace(text, sample=sample))

    def _report_progress(self, seconds: int) -> None:
        if self._total:
            self._emit(Progress(step=min(seconds, self._total), total=self._total, unit="second"))


def _ending_by(segment: Segment, end: float) -> Segment:
    """Keeps its times within the recording, whose last frame was filled with silence."""
    if segment.end <= end:
        return segment
    words = [replace(w, start=min(w.start, end), end=min(w.end, end)) for w in segment.words]
    return replace(segment, start=words[0].start, end=end, words=tuple(words))


def _cut_notice(window: Window) -> Notice:
    return Notice(
        code="transcript_cut",
        message=f"Whisper ran out of tokens between {window.start:.1f} s and {window.end:.1f} s, "
        "so words there may be missing or repeated. Try a shorter prompt, or a larger model.",
    )
