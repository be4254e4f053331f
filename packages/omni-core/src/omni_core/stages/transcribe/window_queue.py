"""Keeps a recording's windows in the engine's batch, and writes their transcripts in order."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import wait

from omni_core.stages.transcribe.engine import WhisperEngine, WindowTask
from omni_core.stages.transcribe.window_decoding import RecordingState, Split
from omni_core.stages.transcribe.windows import Window
from omni_core.stages.transcribe.writer import TranscriptWriter

_POLL_SECONDS = 0.05


class WindowQueue:
    """A WindowQueue holds the windows of one request whose text has not been written yet."""

    def __init__(
        self, engine: WhisperEngine, recording: RecordingState, writer: TranscriptWriter
    ) -> None:
        self._engine = engine
        self._recording = recording
        self._writer = writer
        self._tasks: deque[WindowTask] = deque()
        # With more windows than places, a slow one at the front leaves no place empty.
        self._limit = 2 * engine.max_windows

    def add(self, windows: Iterable[Window]) -> None:
        """Submits windows, and writes those that are finished. It waits if it holds too many."""
        for window in windows:
            self._tasks.append(WindowTask(self._recording, window))
            self._engine.submit(self._tasks[-1])
        while self._tasks and (len(self._tasks) >= self._limit or self._tasks[0].outcome.done()):
            self._settle_first()

    def finish(self) -> None:
        """Waits for every window, and writes it."""
        while self._tasks:
            self._settle_first()

    def close(self) -> None:
        """Drops the windows that remain, as when the request is cancelled."""
        for task in self._tasks:
            task.outcome.cancel()

    def _settle_first(self) -> None:
        """Waits for the first window, and then writes it or puts its two parts in its place."""
        turns = self._engine.turns
        while wait([self._tasks[0].outcome], _POLL_SECONDS).not_done:
            if self._engine.turns != turns:  # An engine that has hung must not seem alive.
                turns = self._engine.turns
                self._writer.allow_cancelling()
        task = self._tasks.popleft()
        window, outcome = task.window, task.outcome.result()
        if not isinstance(outcome, Split):
            self._writer.add(window, outcome)
            return
        parts = (window[: outcome.frame], window[outcome.frame :])
        again = [WindowTask(self._recording, part, outcome) for part in parts if part.phrases()]
        self._tasks.extendleft(reversed(again))
        for task in again:
            self._engine.submit(task)
