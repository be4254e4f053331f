"""Measures contenders' peak memory along with their time, for the memory suites."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from omni_core.bench.suite import Result, relative_error
from omni_core.bench.tables import Columns, format_table, mebibytes, speed_column
from omni_core.bench.worker import (
    Run,
    Session,
    Worker,
    peak_memory,
    reset_peak_memory,
    time_workers,
)
from omni_core.weights.memory.pages import scratch_folder


class MemorySession(Session):
    """A MemorySession also measures how far its contender raises the process's peak memory.

    diffusers imports its classes lazily. Those named in `preload` are imported before the count
    starts, and if `counts_loading` is False, the contender is also loaded before it.
    """

    def __init__(
        self,
        load: Callable[[], Run],
        threads: int,
        preload: Sequence[str] = (),
        counts_loading: bool = True,
    ) -> None:
        super().__init__(load, threads)
        self._preload = ("AutoencoderKL", "DDPMPipeline", *preload)
        self._counts_loading = counts_loading

    def start(self) -> None:
        import diffusers

        for name in self._preload:
            getattr(diffusers, name)
        self._start_counting()
        super().start()
        if not self._counts_loading:
            self._start_counting()

    def time(self) -> Result:
        result = super().time()
        if torch.is_tensor(result["output"]):
            result["output"] = result["output"].numpy()
        return result

    def finish(self) -> int:
        """Returns the bytes by which the peak has risen."""
        return peak_memory() - self._baseline

    def _start_counting(self) -> None:
        self._baseline: int = psutil.Process().memory_info().rss
        reset_peak_memory()


@contextmanager
def folder_on_disk() -> Iterator[Path]:
    """Yields a temporary folder on a disk, since the system's usual one may be in memory."""
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        yield Path(folder)


def in_worker(prepare: Callable[[], Any], threads: int) -> Any:
    """Calls a function in a short-lived process, so that the memory it takes is freed."""
    with closing(Worker(Session(partial(_as_run, prepare), threads))) as worker:
        worker.ask("start")
        return worker.ask("time")["output"]


def _as_run(function: Callable[[], Any]) -> Run:
    return lambda: {"output": function()}


def race_for_memory(
    sessions: Mapping[str, MemorySession], rounds: int, warm_up: bool
) -> dict[str, Result]:
    """Returns each contender's times, memory and error. The first is the reference for errors."""
    rows = {}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(session)))
            for name, session in sessions.items()
        }
        for worker in workers.values():
            worker.ask("start")
            if warm_up:
                worker.ask("time")
        runs = time_workers(workers, rounds)
        expected = next(iter(runs.values()))[-1]["output"].astype(np.float64)
        for name, worker in workers.items():
            times = [run["seconds"] for run in runs[name]]
            output = runs[name][-1]["output"]
            rows[name] = {
                "median_s": statistics.median(times),
                "times_s": times,
                "memory_bytes": worker.ask("finish"),
                "error": relative_error(output, expected),
                "largest_difference": float(np.abs(output - expected).max()),
            }
    return rows


def memory_table(result: Result, more_columns: Columns | None = None) -> str:
    """Formats a result whose contenders came from `race_for_memory`."""
    columns: Columns = {
        "median": lambda row: f"{row['median_s']:.2f} s",
        **speed_column(result),
        "memory": lambda row: mebibytes(row["memory_bytes"]),
        "error": lambda row: f"{row['error']:.1e}",
        **(more_columns or {}),
    }
    return format_table(result["title"], result["contenders"], columns)
