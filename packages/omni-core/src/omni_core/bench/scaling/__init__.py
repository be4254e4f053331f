"""Defines the scaling suites: what more replicas, ranks and nodes give, and what they cost.

Each of their results has this form:

    {
        "title": "A 4,096-token transformer",
        "measurements": {"one rank": (812.0, "ms"), "two ranks": (455.0, "ms")},
        "ratios": {"two ranks' speed over one's": 1.78},
        "error": 2e-7,
    }

`error` is how far the output is from that of one rank or replica; `worst_error` gives it. Unless
it is below the result's `max_error` (by default `MAX_ERROR`), the result is void.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from omni_core.bench.suite import MAX_ERROR, Result, Suite, SuiteRun, relative_error
from omni_core.bench.tables import format_lines


def scaling_suite(measure: Callable[[SuiteRun], Iterable[Result]]) -> Suite:
    """Returns a suite whose results have the form above. Every rank and replica has one thread."""

    def run_with_limit(run: SuiteRun) -> Iterator[Result]:
        for result in measure(run):
            yield {"max_error": MAX_ERROR, **result}

    return Suite(run=run_with_limit, table=_table, fault=_fault)


def worst_error(outputs: Iterable[Any], expected: Any) -> float:
    """Returns the largest relative error among some arrays, or NaN if any error is NaN."""
    # Python's `max` could drop a NaN.
    return float(np.max([relative_error(output, expected) for output in outputs]))


def is_void(result: Result) -> bool:
    """Returns whether a result's error is too large, or NaN."""
    return not result["error"] < result["max_error"]


def _fault(key: str, result: Result) -> str | None:
    if is_void(result):
        return f"The error on {key} is over {result['max_error']}, so its figures are void."
    return None


def _table(result: Result) -> str:
    cells = []
    for name, (value, unit) in result["measurements"].items():
        decimals = 0 if abs(value) >= 1000 else 2
        cells.append((name, f"{value:,.{decimals}f}", f" {unit}"))
    for name, ratio in result["ratios"].items():
        cells.append((name, f"{ratio:.2f}", "x"))
    verdict = ", so this is void" if is_void(result) else ""
    cells.append(("error", f"{result['error']:.1e}", verdict))
    width = max(len(name) for name, _, _ in cells)
    lines = [f"{name:{width}}{value:>12}{unit}" for name, value, unit in cells]
    return format_lines(result["title"], lines)
