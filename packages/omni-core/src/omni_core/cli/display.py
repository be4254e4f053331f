"""Shows a request as it runs: text and paths on stdout, and everything else on stderr."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from omni_core.api import Chunk, Notice, Progress, Segment, Text, Transcript
from omni_core.runtime.files import is_stdout
from omni_core.runtime.request_group import PipelineRun
from omni_core.runtime.result import Result
from omni_core.stages.diffusion.progress import LoneBar


class _Bar(LoneBar):
    pass


# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}, "\ufffd")


class Display:
    """With one sample, text is shown as it is written. With several, each is shown once it is
    whole, in the order in which they were asked for. Each job's position is its index."""

    def __init__(self, jobs: Sequence[PipelineRun], seed: int, output: Path | None) -> None:
        self._jobs, self._seed = jobs, seed
        # Standard output that carries the saved file must carry nothing else.
        self._results = sys.stderr if output and is_stdout(output) else sys.stdout
        self._unshown = deque(
            (job.position, job.first_sample + sample)
            for job in jobs
            for sample in range(job.legs[0].task.request.n)
        )
        self._streams = len(self._unshown) == 1
        self._texts: dict[tuple[int, int], list[str]] = {}
        self._separator = ""
        self._timed_stages: set[int] = set()
        self._notes: set[str] = set()
        self._steps: dict[int, int] = {}
        self._bar: Any = None

    def show(self, chunk: Chunk) -> None:
        if isinstance(chunk, Segment):
            self._timed_stages.add(chunk.stage)
            if is_heard(chunk, self._jobs[chunk.request]):
                self._print(f"Heard: {timed_line(chunk)}\n", sys.stderr)
            elif self._streams:
                self._print(f"{timed_line(chunk)}\n", self._results)
        elif isinstance(chunk, Notice):
            self._note(chunk.message)
        elif isinstance(chunk, Progress):
            self._advance(chunk)
        elif chunk.stage in self._timed_stages:
            return  # Its words have been shown already, with their times.
        elif isinstance(chunk, Transcript):
            self._print(f"Heard: {chunk.text.strip()}\n", sys.stderr)
        elif isinstance(chunk, Text) and self._streams:
            self._print(chunk.text + ("\n" if chunk.finish_reason else ""), self._results)

    def finish(self, job: int, sample: int, result: Result) -> None:
        """Is told of each sample that is complete."""
        if not self._streams:
            self._texts[job, sample] = result.texts
            while self._unshown and self._unshown[0] in self._texts:
                self._print_texts(self._texts.pop(self._unshown.popleft()))
        # Whisper has no such flag, and raises a notice of its own.
        is_transcript = self._jobs[job].legs[-1].pool.info.transcribes
        if result.finish_reason == "length" and not is_transcript:
            self._note("The text was cut short at its limit of tokens (--max-tokens).")

    def saved(self, path: Path) -> None:
        if self._results is sys.stdout:
            # A reader that has left, as `head` does, must not cost the samples that are to come.
            with suppress(OSError):
                self._print(f"{path}\n", sys.stdout)

    def close(self) -> None:
        """Shows the finished texts that were waiting for an earlier one."""
        with suppress(OSError):  # The terminal may have gone.
            if self._bar is not None:
                self._bar.close()
            for key in sorted(self._texts):
                self._print_texts(self._texts.pop(key))

    def _advance(self, progress: Progress) -> None:
        self._steps[progress.request] = progress.step
        total = progress.total * len(self._jobs)
        if self._bar is None:
            title = f"Generating from seed {self._seed}"
            self._bar = _Bar(desc=title, total=total, unit="step", miniters=1)
        self._bar.total = total
        self._bar.update(min(sum(self._steps.values()), total) - self._bar.n)

    def _note(self, message: str) -> None:
        if message not in self._notes:  # Every sample may raise the same one.
            self._notes.add(message)
            with suppress(OSError):
                self._print(f"{message}\n", sys.stderr)

    def _print_texts(self, texts: Sequence[str]) -> None:
        for text in texts:
            self._print(f"{self._separator}{text}\n", self._results)
            self._separator = "\n"

    def _print(self, text: str, stream: TextIO) -> None:
        if stream.isatty():
            text = text.translate(_CONTROLS)
        if self._bar is not None and (stream.isatty() or stream is sys.stderr):
            self._bar.clear()  # Its next step draws it again, below this text.
        print(text, end="", file=stream, flush=True)


def is_heard(segment: Segment, job: PipelineRun) -> bool:
    """Whether it is part of a question that a later stage answers, and so not of the result."""
    return any(leg.hears and leg.pool.config.stage_id == segment.stage for leg in job.legs)


def timed_line(segment: Segment) -> str:
    return f"[{_clock(segment.start)} --> {_clock(segment.end)}] {segment.text.strip()}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{milliseconds / 1000:06.3f}"
