"""One contender in a process of its own, so that its threads and peak memory are its own."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from omni_core.bench import contenders
from omni_core.bench.contenders import Job
from omni_core.plugin.errors import OmniError, summarize

_DEADLINE_SECONDS = 1800


class Worker:
    def __init__(self, session: object) -> None:
        """The session's methods are its commands."""
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(session, far_end))
        self._process.start()
        far_end.close()

    def ask(self, command: str) -> Any:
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
        self._pipe.close()
        self._process.join(2)
        self._process.kill()
        self._process.join()


class Session:
    """The commands of a contender for speed."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def export(self) -> None:
        contenders.export(self.job)

    def start(self) -> tuple[float, float, Any]:
        """Seconds to set up, seconds for the first call, and its output."""
        self.contender = contenders.load(self.job)
        started = time.perf_counter()
        self.function = self.contender.start()
        ready = time.perf_counter()
        output = np.array(self.function())
        first_call = time.perf_counter() - ready
        self.function()
        with suppress(OSError):  # The peak should be the timed runs', not a compiler's.
            Path("/proc/self/clear_refs").write_text("5")
        return ready - started, first_call, output

    def time(self) -> float:
        started = time.perf_counter()
        self.function()
        return time.perf_counter() - started

    def finish(self) -> dict[str, Any]:
        return {"peak_memory_bytes": peak_memory(), **self.contender.notes()}


def peak_memory() -> int:
    with suppress(OSError):
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes, on macOS.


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
