"""`omni bench scaling`: what more replicas, ranks and nodes give, and what they cost.

Each suite is a module here, imported when it runs, with
`def run(platform: str, rounds: int | None) -> list[dict[str, Any]]`. Each row has this form:

    {
        "title": "A 4,096-token transformer",
        "measurements": {"one rank": (812.0, "ms"), "two ranks": (455.0, "ms")},
        "ratios": {"two ranks' speed over one's": 1.78},
        "error": 2e-7,
    }

`error` is how far the output is from that of one rank or replica; `relative_error` gives it. Unless
it is below the row's `max_error` (by default `MAX_ERROR`), the row is void and the command fails.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

Row = dict[str, Any]

MAX_ERROR = 1e-4
SUITES = {
    "replicas": "replicas",
    "routing": "routing",
    "ulysses": "ulysses",
    "allgather": "allgather",
    "ray": "ray_cost",
}


def run_suite(name: str, platform: str, threads: int, rounds: int | None) -> Iterator[Row]:
    """`threads` is not passed on, since every rank and replica has one."""
    for row in import_module(f"{__name__}.{SUITES[name]}").run(platform, rounds):
        yield {"max_error": MAX_ERROR, **row}


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    if output.shape != expected.shape:
        return float("inf")
    return float((output.double() - expected.double()).norm() / expected.double().norm())


def is_void(row: Row) -> bool:
    return not row["error"] < row["max_error"]  # NaN is void too.


def table(row: Row) -> str:
    cells = [
        (name, f"{value:,.{0 if abs(value) >= 1000 else 2}f}", f" {unit}")
        for name, (value, unit) in row["measurements"].items()
    ]
    cells += [(name, f"{ratio:.2f}", "x") for name, ratio in row["ratios"].items()]
    cells.append(("error", f"{row['error']:.1e}", ", so this is void" if is_void(row) else ""))
    width = max(len(name) for name, _, _ in cells)
    lines = [f"  {name:{width}}{value:>12}{unit}" for name, value, unit in cells]
    return "\n".join([f"\n{row['title']}", *lines])
