"""Transcribes windows with continuous batching, on one thread for all requests."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from omni_core.api import Cores
from omni_core.integrations.parking import ParkedTensors
from omni_core.options.transcribe import MAX_BEAM_SIZE
from omni_core.plugin.errors import summarize
from omni_core.stages.transcribe.engine_thread import EngineThread, fail
from omni_core.stages.transcribe.languages import MAX_PASSAGES
from omni_core.stages.transcribe.model import WhisperModel
from omni_core.stages.transcribe.search import TokenCandidate
from omni_core.stages.transcribe.spectrogram import LogMel
from omni_core.stages.transcribe.vocabulary import Vocabulary
from omni_core.stages.transcribe.window_decoding import (
    Outcome,
    RecordingState,
    Split,
    WindowDecoding,
    nan_error,
)
from omni_core.stages.transcribe.windows import Window

T = TypeVar("T")

_MAX_FAILURES = 3


def beam_count(max_windows: int) -> int:
    """Returns how many beams the text's KV cache holds. A greedy search has one."""
    return max(max_windows, 2 * MAX_BEAM_SIZE)


@dataclass(eq=False)
class WindowTask:
    """A WindowTask asks for one window to be transcribed. Cancel its `outcome` to drop it."""

    recording: RecordingState
    window: Window
    split: Split | None = None
    """What made it, if it is a part of a window that has been tried whole."""
    outcome: "Future[Outcome]" = field(default_factory=Future)


@dataclass(eq=False)
class _RunningTask:
    task: WindowTask
    decoding: WindowDecoding
    slot: int
    beams: list[int]
    """Which of the KV cache's beams are its own."""


class WhisperEngine:
    """A WhisperEngine encodes each window as room comes free, and decodes them all together."""

    def __init__(
        self,
        model: WhisperModel,
        vocabulary: Vocabulary,
        log_mel: LogMel,
        cores: Cores,
        max_windows: int,
    ) -> None:
        self.model = model
        self.max_windows = max_windows
        self.turns = 0
        """It grows for as long as the engine makes progress."""
        self._vocabulary = vocabulary
        self._log_mel = log_mel
        self._cores = cores
        self._beam_blocks = math.ceil(model.text_positions / model.layout.block_tokens)
        spare = beam_count(max_windows) * self._beam_blocks
        self._spare_blocks = range(spare, spare + 1 + MAX_PASSAGES)
        self._allocate()
        self._suppression = self._mask(vocabulary.never_written)
        self._first_suppression = self._mask(vocabulary.never_first)
        # Only the engine's thread touches what follows.
        self._waiting: list[WindowTask] = []
        self._running: list[_RunningTask] = []
        self._finished: dict[WindowTask, Outcome] = {}
        self._failures: list[Exception] = []
        self._thread = EngineThread(self._work, on_stop=self._fail_all)

    def submit(self, task: WindowTask) -> None:
        """Queues a window."""
        self._thread.call_soon(lambda: self._waiting.append(task), task.outcome)

    def on_host(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs other work of the processor's. If the model is there too, they take turns."""
        if self.model.device.type != "cpu":
            return work(*arguments)

        def in_turn() -> T:
            with self._turn():
                return work(*arguments)

        return self._thread.call(in_turn)

    def failure(self) -> str | None:
        """Returns why steps keep failing. Some errors of a device last until it reopens."""
        failures = self._failures
        return summarize(failures[-1]) if len(failures) >= _MAX_FAILURES else None

    def sleep(self, stage: object) -> Callable[[], None]:
        """Frees what the engine and its stage hold on the device, and returns what wakes them."""
        self._thread.call(self._drop_cancelled)  # A last step may be running.
        self.model.release()
        parked = ParkedTensors(stage, self.model.selector.platform)

        def wake() -> None:
            try:
                self._allocate()
                parked.restore()
            except BaseException:
                self.model.release()
                raise

        return wake

    def close(self) -> None:
        """Stops the engine's thread, after the step that it is running."""
        self._thread.stop()

    def _allocate(self) -> None:
        self.model.allocate(self._spare_blocks.stop)
        self.model.allocate_audio(self.max_windows)

    def _mask(self, tokens: Sequence[int]) -> Tensor:
        """Returns what is added to the logits to rule out these tokens."""
        mask = torch.zeros(self.model.model.config.vocab_size)
        mask[[token for token in tokens if token < len(mask)]] = -torch.inf
        return mask.to(self.model.device)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._cores.turn(), torch.no_grad():
                yield
        finally:
            self.turns += 1
            if not self._running and not self._waiting:
                self._cores.rest()

    def _work(self) -> bool:
        """Encodes one window or runs one step, and returns whether there is more to do."""
        if not self._running and not self._waiting:
            return False
        with self._turn():
            self._drop_cancelled()
            if task := self._next_task():
                self._waiting.remove(task)
                with self._failing([task]):
                    self._start(task)
            elif self._running:
                with self._failing([running.task for running in self._running]):
                    self._step(self._running)
            self._deliver()
        return True

    def _deliver(self) -> None:
        """Frees what the finished windows hold, and only then lets their requests go on."""
        finished, self._finished = self._finished, {}
        self._running = [running for running in self._running if running.task not in finished]
        for task, outcome in finished.items():
            with suppress(InvalidStateError):  # It has been cancelled.
                task.outcome.set_result(outcome)

    def _fail_all(self, error: BaseException) -> None:
        for task in (*self._waiting, *(running.task for running in self._running)):
            fail(task.outcome, error)

    def _drop_cancelled(self) -> None:
        self._waiting = [task for task in self._waiting if not task.outcome.done()]
        self._running = [running for running in self._running if not running.task.outcome.done()]

    @contextmanager
    def _failing(self, tasks: Sequence[WindowTask]) -> Iterator[None]:
        """Gives an error to the tasks that were being worked on."""
        try:
            yield
        except Exception as error:
            self._failures = [*self._failures, error][-_MAX_FAILURES:]
            for task in tasks:
                fail(task.outcome, error)
        else:
            self._failures = []
        self._drop_cancelled()

    def _next_task(self) -> WindowTask | None:
        """Returns the window to start, if there is room. A long recording holds up no short one."""
        if not self._waiting or len(self._running) == self.max_windows:
            return None
        counts = Counter(id(running.task.recording) for running in self._running)
        task = min(self._waiting, key=lambda task: (counts[id(task.recording)], not task.split))
        return task if task.recording.beam_size <= len(self._free_beams()) else None

    def _free_beams(self) -> list[int]:
        taken = {beam for running in self._running for beam in running.beams}
        return [beam for beam in range(beam_count(self.max_windows)) if beam not in taken]

    def _start(self, task: WindowTask) -> None:
        # The lowest are taken, so that a CPU touches no more memory than its batches need.
        slot = min(set(range(self.max_windows)) - {running.slot for running in self._running})
        beams = self._free_beams()[: task.recording.beam_size]
        blocks = [beam * self._beam_blocks + i for beam in beams for i in range(self._beam_blocks)]
        self.model.encode(self._log_mel(task.window.frames.ravel()), slot)

        recording = task.recording
        decoding = WindowDecoding(
            self.model, self._vocabulary, recording, task.window, slot, blocks
        )
        # When a part starts depends on other requests, so it leaves the recording's language alone.
        so_far = task.split.language if task.split else recording.language_so_far
        split = decoding.begin(self._spare_blocks, so_far)
        if task.split is None:
            recording.language_so_far = decoding.language
        if split is not None:
            self._finished[task] = split
            return
        running = _RunningTask(task, decoding, slot, beams)
        self._running.append(running)
        self._step([running])

    def _step(self, batch: Sequence[_RunningTask]) -> None:
        """Runs the decoder once, and gives each beam of these windows its next token."""
        owners = [running.decoding for running in batch for _ in running.decoding.search.beams]
        pieces = [piece for running in batch for piece in running.decoding.search.pieces()]
        logits = self.model.decode(pieces, [owner.audio_blocks for owner in owners])
        candidates = self._candidates(logits, owners)
        all_queries = self.model.alignment_queries()
        queries = [all_queries[end - 1] for end in accumulate(len(p.tokens) for p in pieces)]

        copies = []
        row = 0
        for running in batch:
            search = running.decoding.search
            rows = slice(row, row + len(search.beams))
            row = rows.stop
            if any(math.isnan(own[0].log_probability) for own in candidates[rows]):
                fail(running.task.outcome, nan_error(self.model))
                continue
            copies += search.advance(candidates[rows], queries[rows])
            if not search.beams and (outcome := running.decoding.conclude()) is not None:
                self._finished[running.task] = outcome
        if copies:
            self.model.copy_blocks(*zip(*copies, strict=True))

    def _candidates(
        self, logits: Tensor, owners: Sequence[WindowDecoding]
    ) -> list[list[TokenCandidate]]:
        """Returns each row's likeliest tokens, or one that is drawn at its owner's temperature."""
        logits = logits + self._suppression
        for row, owner in enumerate(owners):
            if not owner.search.beams[0].tokens:
                logits[row] += self._first_suppression
        log_probabilities = logits.log_softmax(1)
        count = max(owner.search.candidates_needed for owner in owners)
        if count == 1:
            values, tokens = log_probabilities.max(dim=1, keepdim=True)
        else:
            values, tokens = log_probabilities.topk(count)
        candidates = [
            list(map(TokenCandidate, *row))
            for row in zip(tokens.tolist(), values.tolist(), strict=True)
        ]
        for row, owner in enumerate(owners):
            if owner.temperature:
                candidates[row] = [_draw(log_probabilities[row].cpu(), owner)]
        return candidates


def _draw(log_probabilities: Tensor, owner: WindowDecoding) -> TokenCandidate:
    """Samples by adding Gumbel noise, since dividing by a tiny temperature would overflow."""
    noise = torch.empty_like(log_probabilities).exponential_(generator=owner.generator)
    token = int((log_probabilities - owner.temperature * noise.clamp_min(1e-30).log()).argmax())
    return TokenCandidate(token, float(log_probabilities[token]))
