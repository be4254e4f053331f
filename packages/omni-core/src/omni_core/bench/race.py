"""Times whole requests, with each contender in its own process, and checks that they agree."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from omni_core.bench.suite import Result
from omni_core.bench.tables import Columns, format_table, speed_column
from omni_core.bench.worker import Run, Session, Worker, time_workers

Contenders = Mapping[str, Callable[[], Run]]
"""By name, a picklable function that loads a contender. The first is the reference."""

_SETTLE_SECONDS = 0.2
_FLOAT_TOLERANCE = 1e-3


def race(contenders: Contenders, threads: int, rounds: int) -> dict[str, Result]:
    """Warms the contenders up, times them in turn, and returns a row for each.

    A row's "error" is 1 if any of its outputs differed from the reference's, and otherwise 0.
    """
    runs = time_in_turn(contenders, threads, rounds, _SETTLE_SECONDS)
    expected = next(iter(runs.values()))[0]["output"]
    return {name: _summary(runs[name], expected) for name in runs}


def time_in_turn(
    contenders: Contenders, threads: int, rounds: int, settle_seconds: float
) -> dict[str, list[Result]]:
    """Warms each contender up in a process of its own, and returns its timed runs."""
    with ExitStack() as stack:
        workers = {}
        for name, load in contenders.items():
            workers[name] = stack.enter_context(closing(Worker(Session(load, threads))))
            workers[name].ask("start")
            workers[name].ask("time")
        return time_workers(workers, rounds, settle_seconds)


def race_table(result: Result) -> str:
    """Formats a result whose contenders came from `race`."""
    rows = result["contenders"]
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.1f} ms",
        **speed_column(result),
        "output": lambda row: "differs" if row["error"] else "the same",
    }
    omni = rows["omni"]
    notes = []
    if "first_audio_s" in omni:
        seconds = omni["first_audio_s"]
        share = seconds / next(iter(rows.values()))["median_s"]
        notes.append(f"omni's first audio: {seconds:.2f} s, {share:.0%} of the first row's time")
    if "least_sound_ahead_s" in omni:
        notes.append(f"playback's least lead: {omni['least_sound_ahead_s']:.2f} s")
    return format_table(result["title"], rows, columns, notes)


def _summary(runs: list[Result], expected: Any) -> Result:
    times = [run["seconds"] for run in runs]
    row = {"median_s": statistics.median(times), "times_s": times}
    for name in runs[0].keys() & {"first_audio_s", "overhead"}:
        row[name] = statistics.median(run[name] for run in runs)
    if "least_sound_ahead_s" in runs[0]:
        row["least_sound_ahead_s"] = float(min(run["least_sound_ahead_s"] for run in runs))
    return row | {"error": float(not all(_is_same(run["output"], expected) for run in runs))}


def _is_same(output: Any, expected: Any) -> bool:
    if isinstance(output, list) and isinstance(expected, list):
        return len(output) == len(expected) and all(map(_is_same, output, expected))
    output, expected = np.asarray(output), np.asarray(expected)
    if output.shape != expected.shape:
        return False
    if output.dtype == np.uint8:  # Pictures, which may be rounded differently.
        return bool(abs(output.astype(int) - expected).max() <= 1)
    if output.dtype.kind == "f":
        difference = np.linalg.norm(output - expected)
        return bool(difference <= _FLOAT_TOLERANCE * np.linalg.norm(expected))
    return bool((output == expected).all())
