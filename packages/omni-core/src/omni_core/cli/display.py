"""Shows a request as it runs: text and paths on stdout, and everything else on stderr."""

import json
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from omni_core.api import Chunk, Notice, Progress, Segment, Text, ToolCall, Transcript
from omni_core.cli.progress import ProgressLine
from omni_core.media.subtitles import clock
from omni_core.runtime.files import is_stdout
from omni_core.runtime.graph import PipelineRun
from omni_core.runtime.result import Result
from omni_core.runtime.several_inputs import input_paths

SampleKey = tuple[int, int]
"""The position of a run, and the number of a sample."""

# A model's text must not drive the terminal.
_CONTROL_CHARACTERS = {*range(32), *range(127, 160)} - {ord("\t"), ord("\n")}
_REPLACEMENTS = dict.fromkeys(_CONTROL_CHARACTERS, "\ufffd")


class _WholeAnswer(NamedTuple):
    reasoning: str | None
    texts: list[str]


class Display:
    """A Display prints the text, progress and notices of `omni generate`.

    With one sample, text is shown as it is written. With several, each is shown once it is whole,
    in the order in which they were asked for.
    """

    def __init__(
        self, runs: Sequence[PipelineRun], seed: int, output: Path | None, shows_times: bool
    ) -> None:
        """Each run's position must be its index."""
        self._runs = runs
        self._shows_times = shows_times
        self._input_paths = input_paths(runs)
        self._has_several_inputs = len(set(self._input_paths.values())) > 1
        # Standard output that carries the saved file must carry nothing else.
        self._result_stream = sys.stderr if output and is_stdout(output) else sys.stdout
        self._unshown: deque[SampleKey] = deque()
        for run in runs:
            for sample in range(run.sample_count):
                self._unshown.append((run.position, run.first_sample + sample))
        self._streams_text = len(self._unshown) == 1
        self._waiting_texts: dict[SampleKey, _WholeAnswer] = {}
        self._separator = ""
        self._timed_stages: set[int] = set()
        self._notices_shown: set[str] = set()
        self._runs_with_notices: set[int] = set()
        self._finished_runs: set[int] = set()
        self._progress = ProgressLine(len(runs), seed)
        self._is_line_open = False
        """Whether streamed text has left the cursor in mid-line, where a bar would overwrite it."""
        self._is_line_cut = False
        """Whether such a line was ended early, and its text has yet to go on."""
        self._is_reasoning = False
        """Whether the model's reasoning is the last thing that was streamed."""
        self._has_words = self._has_calls = False
        """What the answer that is being streamed has had so far."""

    def show(self, chunk: Chunk) -> None:
        """Prints whatever of a chunk can be shown at once."""
        if isinstance(chunk, Segment):
            if self._shows_times:
                self._show_segment(chunk)
        elif isinstance(chunk, Notice):
            self._runs_with_notices.add(chunk.request)
            self._show_notice_about(chunk.request, chunk.message)
        elif isinstance(chunk, Progress):
            self._end_line()
            self._progress.update(chunk, self._finished_runs)
        elif chunk.stage in self._timed_stages:
            return  # Its words have been shown already, with their times.
        elif isinstance(chunk, Transcript):
            self._print(f"Heard: {chunk.text.strip()}\n", sys.stderr)
        elif isinstance(chunk, Text) and self._streams_text:
            self._stream_answer(chunk)

    def finish(self, position: int, sample: int, result: Result) -> None:
        """Takes a sample that is complete, and prints its text when its turn comes."""
        self._finished_runs.add(position)
        if self._streams_text:
            for call in result.tool_calls:
                self._print(f"{_call_line(call)}\n", self._result_stream)
        else:
            self._waiting_texts[position, sample] = _WholeAnswer(result.reasoning, _texts(result))
            while self._unshown and self._unshown[0] in self._waiting_texts:
                self._print_texts(self._unshown.popleft())
        # --max-tokens does not apply to a transcriber, which sends a notice of its own.
        is_transcript = self._runs[position].tasks[-1].pool.info.transcribes
        if result.finish_reason == "length" and not is_transcript:
            self._show_notice("The text was cut short at its limit of tokens (--max-tokens).")
        is_empty = is_transcript and not (result.text or "").strip()
        if is_empty and position not in self._runs_with_notices:  # A notice would have said why.
            self._show_notice_about(position, "No speech was heard.")

    def show_path(self, path: Path) -> None:
        """Prints the path of a file that has been saved."""
        if self._result_stream is sys.stdout:
            # A reader that has left, as `head` does, must not cost the samples that are to come.
            with suppress(OSError):
                self._print(f"{path}\n", sys.stdout)

    def close(self) -> None:
        """Shows the finished texts that were waiting for an earlier one."""
        with suppress(OSError):  # The terminal may have gone.
            if self._progress.has_begun:
                self._end_line()
                self._progress.close()
            for key in sorted(self._waiting_texts):
                self._print_texts(key)

    def _stream_answer(self, chunk: Text) -> None:
        self._stream_reasoning(chunk)
        self._has_words |= bool(chunk.text)
        self._has_calls |= bool(chunk.tool_calls)
        # An answer of calls alone gets no empty line, so that each line of its output is JSON.
        ends_line = chunk.finish_reason and (self._has_words or not self._has_calls)
        self._stream_text(chunk.text + ("\n" if ends_line else ""))

    def _stream_reasoning(self, chunk: Text) -> None:
        """Prints reasoning on stderr, and ends its line once the answer begins."""
        if chunk.reasoning:
            self._is_reasoning = True
            self._print(chunk.reasoning, sys.stderr)
        if self._is_reasoning and (chunk.text or chunk.finish_reason):
            self._is_reasoning = False
            self._print("\n", sys.stderr)

    def _stream_text(self, text: str) -> None:
        if self._is_line_cut and text:
            self._is_line_cut = False
            text = text[1:] if text[0].isspace() else text  # The line break stands in for it.
        self._print(text, self._result_stream)

    def _show_segment(self, segment: Segment) -> None:
        self._timed_stages.add(segment.stage)
        if is_question(segment, self._runs[segment.request]):
            self._print(f"Heard: {timed_line(segment)}\n", sys.stderr)
        elif self._streams_text:
            self._print(f"{timed_line(segment)}\n", self._result_stream)

    def _show_notice_about(self, position: int, message: str) -> None:
        source = self._input_paths.get(position) if self._has_several_inputs else None
        self._show_notice(f"{source}: {message}" if source else message)

    def _show_notice(self, message: str) -> None:
        if message not in self._notices_shown:  # Every sample may raise the same one.
            self._notices_shown.add(message)
            with suppress(OSError):
                self._end_line()
                self._print(f"{message}\n", sys.stderr)

    def _print_texts(self, key: SampleKey) -> None:
        position, _ = key
        reasoning, texts = self._waiting_texts.pop(key)
        for text in texts:
            self._print(self._separator, self._result_stream)
            if self._has_several_inputs and position in self._input_paths:
                self._print(f"{self._input_paths[position]}:\n", sys.stderr)
            if reasoning:
                self._print(f"{reasoning}\n", sys.stderr)
                reasoning = None
            self._print(f"{text}\n", self._result_stream)
            self._separator = "\n"

    def _print(self, text: str, stream: TextIO) -> None:
        if stream.isatty():
            text = text.translate(_REPLACEMENTS)
        if text and _is_seen_with_stderr(stream):
            self._progress.clear()
            self._is_line_open = not text.endswith("\n")
        print(text, end="", file=stream, flush=True)

    def _end_line(self) -> None:
        if self._is_line_open:
            self._print("\n", sys.stderr)
            self._is_line_cut = True


def _texts(result: Result) -> list[str]:
    """Returns a sample's texts. Its calls follow its words, each on a line."""
    if not result.tool_calls:
        return result.texts
    return ["\n".join(filter(None, [result.text, *map(_call_line, result.tool_calls)]))]


def _call_line(call: ToolCall) -> str:
    """Returns a call as a line of JSON. Its `arguments` stay text, since they may be cut short."""
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _is_seen_with_stderr(stream: TextIO) -> bool:
    """Returns whether what is written to a stream lands in the same place as the progress bar."""
    if stream is sys.stderr or (stream.isatty() and sys.stderr.isatty()):
        return True
    try:
        return os.path.sameopenfile(stream.fileno(), sys.stderr.fileno())
    except OSError:  # It has been replaced by an object that is not a file.
        return False


def is_question(segment: Segment, run: PipelineRun) -> bool:
    """Returns whether it is part of what a later stage answers, and so not of the result."""
    return any(task.makes_transcript and task.stage_id == segment.stage for task in run.tasks)


def timed_line(segment: Segment) -> str:
    """Returns a segment's text after its times, as a subtitle has them."""
    start, end = (clock(round(seconds * 1000)) for seconds in (segment.start, segment.end))
    return f"[{start} --> {end}] {segment.text.strip()}"
