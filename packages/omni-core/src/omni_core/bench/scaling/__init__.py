"""Defines the scaling suites: what more replicas, ranks and nodes give, and what they cost.

Each of their results has this form:

    {
        "title": "A 4,096-token transformer",
        "measurements": {"one rank": (812.0, "ms"), "two ranks": (455.0, "ms")},
        "ratios": {"two ranks' speed over one's": 1.78},
        "error": 2e-7,
    }

`error` is how far the output is from that of one rank or replica; `relative_error` gives it. Unless
it is below the result's `max_error` (by default `MAX_ERROR`), the result is void.
"""

from collections.abc import Callable, Iterable, Iterator

import torch

from omni_core.bench.suite import MAX_ERROR, Result, Suite, SuiteRun
from omni_core.bench.tables import format_lines


def scaling_suite(measure: Callable[[SuiteRun], Iterable[Result]]) -> Suite:
    """Returns the suite for such results. Every rank and replica has one thread."""

    def run_with_limit(run: SuiteRun) -> Iterator[Result]:
        for result in measure(run):
            yield {"max_error": MAX_ERROR, **result}

    return Suite(run=run_with_limit, table=_table, fault=_fault)


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the norm of two tensors' difference, relative to the norm of the expected one."""
    if output.shape != expected.shape:
        return float("inf")
    return float((output.double() - expected.double()).norm() / expected.double().norm())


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
