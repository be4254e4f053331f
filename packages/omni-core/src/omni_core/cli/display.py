"""Shows a request as it runs: text on stdout, and steps and what was heard on stderr."""

import sys
from typing import Any

from omni_core.api import Chunk, Progress, Text, Transcript
from omni_core.runtime.result import Result
from omni_core.stages.progress import LoneBar


class _Bar(LoneBar):
    pass


# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}, "\ufffd")


class Display:
    def __init__(self, seed: int, samples: int) -> None:
        self._seed, self._streams = seed, samples == 1
        self._bar: Any = None

    def show(self, chunk: Chunk) -> None:
        if isinstance(chunk, Transcript):
            print(f"Heard: {chunk.text.strip().translate(_CONTROLS)}", file=sys.stderr)
        elif isinstance(chunk, Text) and self._streams:
            _write(chunk.text + "\n" * bool(chunk.finish_reason))
        elif isinstance(chunk, Progress):
            if self._bar is None:
                title = f"Generating from seed {self._seed}"
                self._bar = _Bar(desc=title, total=chunk.total, unit="step", miniters=1)
            self._bar.total = chunk.total
            self._bar.update(chunk.step - self._bar.n)

    def close(self, result: Result) -> None:
        if self._bar is not None:
            self._bar.close()
        if result.texts and not self._streams:
            _write("\n\n".join(result.texts) + "\n")
        if result.finish_reason == "length":
            print("The text was cut short at its limit of tokens (--max-tokens).", file=sys.stderr)


def _write(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)
