"""Runs a contender in a separate process, so that it shares no threads or memory with another."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from omni_core.bench.suite import Result, interleave
from omni_core.plugin.errors import OmniError, summarize

Run = Callable[[], Result]
"""A Run does a contender's work once, and returns its "output" and any figures that it measured."""

_DEADLINE_SECONDS = 1800
_EXIT_SECONDS = 2


class Worker:
    """A Worker is a process that holds a copy of a session, and calls its methods on command."""

    def __init__(self, session: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(session, far_end))
        self._process.start()
        far_end.close()

    def ask(self, command: str) -> Any:
        """Calls the session's method of this name, and returns its result."""
        try:
            self._pipe.send(command)
            if not self._pipe.poll(_DEADLINE_SECONDS):
                raise OmniError(f"it gave no answer in {_DEADLINE_SECONDS} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise OmniError("its process died") from None
        if isinstance(answer, OmniError):
            raise answer
        return answer

    def close(self) -> None:
        """Ends the process, by force if it does not exit promptly."""
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()


class Session:
    """A Session loads one contender in a worker, and times its runs."""

    def __init__(self, load: Callable[[], Run], threads: int) -> None:
        self._load = load
        self._threads = threads

    def start(self) -> None:
        """Loads the contender."""
        import torch  # Not at the top: a peer that needs no torch must not pay for its memory.

        torch.set_num_threads(self._threads)
        torch.set_grad_enabled(False)
        self._run = self._load()

    def time(self) -> Result:
        """Returns the result of one run, with its "seconds" unless the run timed itself."""
        started = time.perf_counter()
        result = self._run()
        return {"seconds": time.perf_counter() - started} | result


def time_workers(
    workers: Mapping[str, Worker], rounds: int, settle_seconds: float = 0
) -> dict[str, list[Any]]:
    """Gives the workers the command "time" in turn, and returns each one's answers."""
    commands = {name: partial(worker.ask, "time") for name, worker in workers.items()}
    return interleave(commands, rounds, settle_seconds)


@contextmanager
def rank_workers(sessions: Sequence[object]) -> Iterator[Callable[[str], list[Any]]]:
    """Starts a worker for each rank, and yields a function that gives them all one command."""
    # The workers end before the threads are joined, since a rank waits for a failed one for ever.
    with ThreadPoolExecutor(len(sessions)) as threads, ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(session))) for session in sessions]

        def ask_all(command: str) -> list[Any]:
            answers = [threads.submit(worker.ask, command) for worker in workers]
            for answer in as_completed(answers):  # Raises as soon as any rank fails.
                answer.result()
            return [answer.result() for answer in answers]

        yield ask_all


def peak_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    with suppress(OSError):
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes, on macOS.


def reset_peak_memory() -> None:
    """Makes `peak_memory` count from now. Only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # The kernel's code for resetting the peak.


def _serve(session: object, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Only results go to stdout.
    with suppress(EOFError, BrokenPipeError):
        while True:
            command = pipe.recv()
            try:
                answer = getattr(session, command)()
            except Exception as error:
                answer = OmniError(summarize(error))
            pipe.send(answer)
