"""Times omni beside its peers on one device, interleaved in this process."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.kernels.selection import tolerance

_WARM_UP_CALLS = 3  # They cover compiling, the check on first use and graph capture.
_BURST_SECONDS = 0.03


@dataclass(frozen=True)
class Comparison:
    title: str
    omni: Callable[[], Tensor]
    kernels: Callable[[], list[str]]
    peers: dict[str, Callable[[], Tensor]]
    """The first is the reference for errors."""
    dtype: torch.dtype
    bytes_moved: int = 0
    """If set, omni's speed is also given as a share of a plain copy's bandwidth."""
    skipped: dict[str, str] = field(default_factory=dict)


@torch.no_grad()
def compare(comparison: Comparison, platform: Platform, rounds: int) -> dict[str, Any]:
    def seconds(function: Callable[[], Tensor], calls: int) -> float:
        platform.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            function()
        platform.synchronize()
        return (time.perf_counter() - started) / calls

    functions = {**comparison.peers, "omni": comparison.omni}
    rows: dict[str, dict[str, Any]] = {}
    expected = next(iter(functions.values()))().float()
    for name, function in functions.items():
        seconds(function, _WARM_UP_CALLS)
        rows[name] = {"error": float((function().float() - expected).norm() / expected.norm())}
    if comparison.bytes_moved:
        size = comparison.bytes_moved // 2
        source = torch.ones(size, dtype=torch.uint8, device=platform.device())
        functions["copy"], rows["copy"] = source.clone, {}
    calls = {name: max(1, int(_BURST_SECONDS / seconds(f, 1))) for name, f in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in functions}
    order = list(functions)
    for _ in range(rounds):
        order.append(order.pop(0))
        for name in order:
            times[name].append(seconds(functions[name], calls[name]))
    for name, row in rows.items():
        low, median, high = map(float, np.percentile(times[name], [25, 50, 75]))
        row.update(median_s=median, spread=(high - low) / median, times_s=times[name])
    ours = rows["omni"]["median_s"]
    fastest = min(comparison.peers, key=lambda name: rows[name]["median_s"])
    rows["omni"]["kernels"] = comparison.kernels()
    result = {
        "title": comparison.title,
        "rounds": rounds,
        "contenders": rows | {name: {"skipped": why} for name, why in comparison.skipped.items()},
        "max_error": tolerance(comparison.dtype),
        "fastest_peer": fastest,
        "against_fastest_peer": rows[fastest]["median_s"] / ours,
    }
    if comparison.bytes_moved:
        result["share_of_bandwidth"] = rows["copy"]["median_s"] / ours
    return result


def table(result: dict[str, Any]) -> str:
    ours = result["contenders"]["omni"]
    lines = [
        f"\n{result['title']}",
        f"  {'':22}{'median':>13}{'spread':>8}{'omni is':>9}{'error':>9}",
    ]
    for name, row in result["contenders"].items():
        if "skipped" in row:
            lines.append(f"  {name:22} skipped: {row['skipped']}")
            continue
        error = f"{row['error']:9.1e}" if "error" in row else ""
        ratio = row["median_s"] / ours["median_s"]
        lines.append(
            f"  {name:22}{row['median_s'] * 1e3:10.3f} ms{row['spread']:8.0%}{ratio:8.2f}x{error}"
        )
    share = result.get("share_of_bandwidth")
    bandwidth = f", at {share:.0%} of a copy's bandwidth" if share else ""
    return "\n".join([*lines, f"  omni ran {', '.join(ours['kernels'])}{bandwidth}"])
