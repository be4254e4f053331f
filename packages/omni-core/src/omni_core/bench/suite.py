"""Defines what a benchmark suite is, and how its contenders take turns."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Result = dict[str, Any]
"""Figures by name: an entry of the JSON report, which has a "title", or a part of one."""

MAX_ERROR = 1e-4
"""The relative error at which a result is void, unless it states a "max_error"."""

_Sample = TypeVar("_Sample")


@dataclass(frozen=True, kw_only=True)
class SuiteRun:
    """A SuiteRun holds what one suite needs to know in order to run."""

    name: str
    platform: str
    threads: int
    rounds: int | None = None
    """The value of `--rounds`. Without it, each suite has its own number."""
    peers: Sequence[str] = ()
    workloads: Sequence[Any] = ()
    """The models that the installed families supply to this suite."""


def wrong_output(key: str, result: Result) -> str | None:
    """Returns why a result is void, if omni's output was too far from the reference's."""
    limit = result.get("max_error", MAX_ERROR)
    if "contenders" not in result or result["contenders"]["omni"]["error"] < limit:
        return None
    return f"omni's error on {key} is over {limit}, so its time is void."


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A Suite is a set of measurements that `omni bench` runs by name."""

    run: Callable[[SuiteRun], Iterable[Result]]
    table: Callable[[Result], str]
    """Formats one result for the terminal."""
    fault: Callable[[str, Result], str | None] = wrong_output
    """Given a result's key in the report and the result, returns why it is void, or None."""
    cpu_only: bool = True
    takes_peers: bool = False
    """Whether `--peers` chooses its contenders."""
    has_one_result: bool = False
    """Whether its result's key in the report is the suite's name, in place of "name: title"."""


def interleave(
    contenders: Mapping[str, Callable[[], _Sample]], rounds: int, settle_seconds: float = 0
) -> dict[str, list[_Sample]]:
    """Calls every contender once in each round, and returns what each call returned.

    The order rotates, so that a drift in the machine's speed favours nobody. Thread pools spin for
    a while after their work and would slow the next contender, so each call first waits for
    `settle_seconds`.
    """
    samples: dict[str, list[_Sample]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        order.append(order.pop(0))
        for name in order:
            if settle_seconds:
                time.sleep(settle_seconds)
            samples[name].append(contenders[name]())
    return samples


def summarize_times(times: list[float]) -> Result:
    """Returns the median of some times, and their interquartile range as a share of it."""
    low, median, high = map(float, np.percentile(times, [25, 50, 75]))
    return {"median_s": median, "spread": (high - low) / median, "times_s": times}


def relative_error(output: Any, expected: Any) -> float:
    """Returns the norm of two arrays' difference, relative to the norm of the expected one."""
    if output.shape != expected.shape:
        return float("inf")
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
