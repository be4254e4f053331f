"""Shares an embedding model's steps among the requests that are waiting for it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from omni_core.api import Cores, OmniError
from omni_core.stages.embed.tokens import TokenizedText

Vectors = NDArray[np.float32]
Outcome = tuple[int, Vectors] | Exception
"""The index of a text with its vector, or why the request has failed."""


class EmbeddingJob:
    """An EmbeddingJob is one request's texts. Its thread reads their vectors from `outcomes`."""

    def __init__(self, texts: Sequence[TokenizedText]) -> None:
        self.texts = texts
        # Texts of one length then share a step, where they need no padding.
        self.waiting = deque(sorted(range(len(texts)), key=lambda index: len(texts[index].ids)))
        self.outcomes: SimpleQueue[Outcome] = SimpleQueue()


class EmbeddingBatcher:
    """An EmbeddingBatcher fills each step with a text from each request in turn.

    A step has few tokens, so a short request never waits long behind a long one. One lasting
    thread runs the steps, since each thread that computes would start a pool of its own.
    """

    def __init__(
        self, embed: Callable[[Sequence[TokenizedText]], Vectors], cores: Cores, step_tokens: int
    ) -> None:
        self._embed = embed
        self._cores = cores
        self._step_tokens = step_tokens
        self._jobs: deque[EmbeddingJob] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self.stepping = threading.Lock()
        """It is held during a step, which may outlast a request that was cancelled."""
        self._thread = threading.Thread(target=self._serve, name="omni-embed", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, texts: Sequence[TokenizedText]) -> Iterator[EmbeddingJob]:
        """Queues some texts, and on leaving takes back those that have not run."""
        job = EmbeddingJob(texts)
        with self._changed:
            if self._is_closed:
                raise _closed_error()
            self._jobs.append(job)
            self._changed.notify()
        try:
            yield job
        finally:
            with self._changed:
                if job in self._jobs:
                    self._jobs.remove(job)

    def close(self) -> None:
        """Ends the thread, after the step that it is running."""
        with self._changed:
            self._is_closed = True
            for job in self._jobs:
                job.outcomes.put(_closed_error())
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while not self._is_closed:
            with self.stepping:
                if step := self._next_step():
                    self._run(step)
                    continue
            self._cores.rest()
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)

    def _next_step(self) -> list[tuple[EmbeddingJob, int]]:
        """Takes texts up to the limit of tokens. One that is over the limit has a step alone."""
        step: list[tuple[EmbeddingJob, int]] = []
        tokens = 0
        with self._changed:
            while self._jobs:
                job = self._jobs[0]
                tokens += len(job.texts[job.waiting[0]].ids)
                if step and tokens > self._step_tokens:
                    break
                step.append((job, job.waiting.popleft()))
                self._jobs.popleft()
                if job.waiting:
                    self._jobs.append(job)
        return step

    def _run(self, step: Sequence[tuple[EmbeddingJob, int]]) -> None:
        try:
            with self._cores.turn():
                vectors = self._embed([job.texts[index] for job, index in step])
        except Exception as error:
            jobs = dict.fromkeys(job for job, _ in step)
            if len(jobs) == 1:
                step[0][0].outcomes.put(error)
                return
        else:
            for (job, index), vector in zip(step, vectors, strict=True):
                job.outcomes.put((index, vector))
            return
        for job in jobs:  # Alone, so that one request's fault does not fail the others.
            self._run([entry for entry in step if entry[0] is job])


def _closed_error() -> OmniError:
    return OmniError("The embedding stage has been closed. Open the model again.")
