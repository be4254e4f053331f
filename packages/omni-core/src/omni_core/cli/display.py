"""Shows a request as it runs: text and paths on stdout, and everything else on stderr."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from omni_core.api import Chunk, Notice, Progress, Segment, Text, Transcript
from omni_core.runtime.files import is_stdout
from omni_core.runtime.graph import PipelineRun
from omni_core.runtime.result import Result
from omni_core.stages.diffusion.progress import LoneBar

SampleKey = tuple[int, int]
"""The position of a run, and the number of a sample."""

# A model's text must not drive the terminal.
_CONTROL_CHARACTERS = {*range(32), *range(127, 160)} - {ord("\t"), ord("\n")}
_REPLACEMENTS = dict.fromkeys(_CONTROL_CHARACTERS, "\ufffd")


class _ProgressBar(LoneBar):
    """Draws the steps. It is a subclass only because each of those gets a lock of its own."""


class Display:
    """A Display prints the text, progress and notices of `omni generate`.

    With one sample, text is shown as it is written. With several, each is shown once it is whole,
    in the order in which they were asked for.
    """

    def __init__(self, runs: Sequence[PipelineRun], seed: int, output: Path | None) -> None:
        """Each run's position must be its index."""
        self._runs = runs
        self._seed = seed
        # Standard output that carries the saved file must carry nothing else.
        self._result_stream = sys.stderr if output and is_stdout(output) else sys.stdout
        self._unshown: deque[SampleKey] = deque()
        for run in runs:
            for sample in range(run.sample_count):
                self._unshown.append((run.position, run.first_sample + sample))
        self._streams_text = len(self._unshown) == 1
        self._waiting_texts: dict[SampleKey, list[str]] = {}
        self._separator = ""
        self._timed_stages: set[int] = set()
        self._notices_shown: set[str] = set()
        self._step_of_run: dict[int, int] = {}
        self._bar: Any = None

    def show(self, chunk: Chunk) -> None:
        """Prints whatever of a chunk can be shown at once."""
        if isinstance(chunk, Segment):
            self._timed_stages.add(chunk.stage)
            if is_question(chunk, self._runs[chunk.request]):
                self._print(f"Heard: {timed_line(chunk)}\n", sys.stderr)
            elif self._streams_text:
                self._print(f"{timed_line(chunk)}\n", self._result_stream)
        elif isinstance(chunk, Notice):
            self._show_notice(chunk.message)
        elif isinstance(chunk, Progress):
            self._show_progress(chunk)
        elif chunk.stage in self._timed_stages:
            return  # Its words have been shown already, with their times.
        elif isinstance(chunk, Transcript):
            self._print(f"Heard: {chunk.text.strip()}\n", sys.stderr)
        elif isinstance(chunk, Text) and self._streams_text:
            self._print(chunk.text + ("\n" if chunk.finish_reason else ""), self._result_stream)

    def finish(self, position: int, sample: int, result: Result) -> None:
        """Takes a sample that is complete, and prints its text when its turn comes."""
        if not self._streams_text:
            self._waiting_texts[position, sample] = result.texts
            while self._unshown and self._unshown[0] in self._waiting_texts:
                self._print_texts(self._waiting_texts.pop(self._unshown.popleft()))
        # --max-tokens does not apply to a transcriber, which sends a notice of its own.
        is_transcript = self._runs[position].tasks[-1].pool.info.transcribes
        if result.finish_reason == "length" and not is_transcript:
            self._show_notice("The text was cut short at its limit of tokens (--max-tokens).")

    def show_path(self, path: Path) -> None:
        """Prints the path of a file that has been saved."""
        if self._result_stream is sys.stdout:
            # A reader that has left, as `head` does, must not cost the samples that are to come.
            with suppress(OSError):
                self._print(f"{path}\n", sys.stdout)

    def close(self) -> None:
        """Shows the finished texts that were waiting for an earlier one."""
        with suppress(OSError):  # The terminal may have gone.
            if self._bar is not None:
                self._bar.close()
            for key in sorted(self._waiting_texts):
                self._print_texts(self._waiting_texts.pop(key))

    def _show_progress(self, progress: Progress) -> None:
        self._step_of_run[progress.request] = progress.step
        total = progress.total * len(self._runs)
        if self._bar is None:
            title = f"Generating from seed {self._seed}"
            self._bar = _ProgressBar(desc=title, total=total, unit="step", miniters=1)
        self._bar.total = total
        self._bar.update(min(sum(self._step_of_run.values()), total) - self._bar.n)

    def _show_notice(self, message: str) -> None:
        if message not in self._notices_shown:  # Every sample may raise the same one.
            self._notices_shown.add(message)
            with suppress(OSError):
                self._print(f"{message}\n", sys.stderr)

    def _print_texts(self, texts: Sequence[str]) -> None:
        for text in texts:
            self._print(f"{self._separator}{text}\n", self._result_stream)
            self._separator = "\n"

    def _print(self, text: str, stream: TextIO) -> None:
        if stream.isatty():
            text = text.translate(_REPLACEMENTS)
        if self._bar is not None and (stream.isatty() or stream is sys.stderr):
            self._bar.clear()  # Its next step draws it again, below this text.
        print(text, end="", file=stream, flush=True)


def is_question(segment: Segment, run: PipelineRun) -> bool:
    """Returns whether it is part of what a later stage answers, and so not of the result."""
    return any(task.makes_transcript and task.stage_id == segment.stage for task in run.tasks)


def timed_line(segment: Segment) -> str:
    """Returns a segment's text after its times, as a subtitle has them."""
    return f"[{_clock(segment.start)} --> {_clock(segment.end)}] {segment.text.strip()}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{milliseconds / 1000:06.3f}"
