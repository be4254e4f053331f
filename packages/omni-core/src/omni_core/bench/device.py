"""Times omni beside its peers on one device, interleaved in this process."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.bench.suite import Result, Suite, SuiteRun, interleave, summarize_times, wrong_output
from omni_core.bench.tables import Columns, format_lines, format_table, speed_column
from omni_core.config.settings import resolve
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.selection import Selector
from omni_core.kernels.tolerances import tolerance
from omni_core.plugin.errors import summarize

_ROUNDS = 11
_WARM_UP_CALLS = 3  # They cover compiling, the check on first use and graph capture.
_BURST_SECONDS = 0.03
_CPU_SHRINK = 64


@dataclass(frozen=True)
class Comparison:
    """A Comparison is one computation, as omni does it and as each of its peers does."""

    title: str
    omni: Callable[[], Tensor]
    kernels: Callable[[], list[str]]
    """Returns the names of the kernels that omni ran."""
    peers: dict[str, Callable[[], Tensor]]
    """The first is the reference for errors."""
    dtype: torch.dtype
    bytes_moved: int = 0
    """If set, omni's speed is also given as a share of a plain copy's bandwidth."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The peers that cannot run, each with its reason."""
    added_error: float = 0.0
    """The relative error that quantization may add to that of rounding."""


class DeviceSetup:
    """A DeviceSetup tells a suite which device and dtype to build its comparisons for."""

    def __init__(self, selector: Selector, workloads: Sequence[Any] = ()) -> None:
        self.selector = selector
        self.workloads = workloads
        self.device = selector.platform.device()
        self.dtype = getattr(torch, resolve({}, selector.backend.defaults).dtype)
        self.is_trial = self.device.type in ("cpu", "sim")
        """On a CPU or the simulated device the work is shrunk, and only tries the suite out."""
        self.shrink = _CPU_SHRINK if self.is_trial else 1

    def random(self, *shape: int) -> Tensor:
        """Returns normal noise, on the device and in the dtype."""
        return torch.randn(shape, device=self.device, dtype=self.dtype)


def device_suite(comparisons: Callable[[DeviceSetup], Iterable[Comparison]]) -> Suite:
    """Returns the suite that times each of these comparisons, on any backend."""

    def run_comparisons(run: SuiteRun) -> Iterator[Result]:
        selector = open_platform(run.platform)
        torch.manual_seed(0)
        for comparison in comparisons(DeviceSetup(selector, run.workloads)):
            try:
                result = _compare(comparison, selector.platform, run.rounds or _ROUNDS)
            except Exception as error:  # Time on a device is scarce, so the others still run.
                traceback.print_exc()
                result = {"title": comparison.title, "failure": summarize(error)}
            yield result

    return Suite(run=run_comparisons, table=_table, fault=_fault, cpu_only=False)


def _fault(key: str, result: Result) -> str | None:
    if "failure" in result:
        return f"{key} failed: {result['failure']}."
    return wrong_output(key, result)


def _seconds_per_call(platform: Platform, function: Callable[[], Tensor], calls: int) -> float:
    platform.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        function()
    platform.synchronize()
    return (time.perf_counter() - started) / calls


@torch.no_grad()
def _compare(comparison: Comparison, platform: Platform, rounds: int) -> Result:
    functions = {**comparison.peers, "omni": comparison.omni}
    rows: dict[str, Result] = {}
    expected = next(iter(functions.values()))().float()
    for name, function in functions.items():
        _seconds_per_call(platform, function, _WARM_UP_CALLS)
        rows[name] = {"error": float((function().float() - expected).norm() / expected.norm())}
    if comparison.bytes_moved:
        size = comparison.bytes_moved // 2  # A copy reads each byte, and writes it.
        functions["copy"] = torch.ones(size, dtype=torch.uint8, device=platform.device()).clone
        rows["copy"] = {}

    bursts = {}
    for name, function in functions.items():
        calls = max(1, int(_BURST_SECONDS / _seconds_per_call(platform, function, 1)))
        bursts[name] = partial(_seconds_per_call, platform, function, calls)
    for name, times in interleave(bursts, rounds).items():
        rows[name] |= summarize_times(times)

    rows["omni"]["kernels"] = comparison.kernels()
    omni_seconds = rows["omni"]["median_s"]
    fastest = min(comparison.peers, key=lambda name: rows[name]["median_s"])
    result = {
        "title": comparison.title,
        "rounds": rounds,
        "contenders": rows | {name: {"skipped": why} for name, why in comparison.skipped.items()},
        "max_error": tolerance(comparison.dtype) + comparison.added_error,
        "fastest_peer": fastest,
        "against_fastest_peer": rows[fastest]["median_s"] / omni_seconds,
    }
    if comparison.bytes_moved:
        result["share_of_bandwidth"] = rows["copy"]["median_s"] / omni_seconds
    return result


def _table(result: Result) -> str:
    if "failure" in result:
        return format_lines(result["title"], [f"failed: {result['failure']}"])
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.3f} ms",
        "spread": lambda row: f"{row['spread']:.0%}",
        **speed_column(result),
        "error": lambda row: f"{row['error']:.1e}" if "error" in row else "",
    }
    note = f"omni ran {', '.join(result['contenders']['omni']['kernels'])}"
    if "share_of_bandwidth" in result:
        note += f", at {result['share_of_bandwidth']:.0%} of a copy's bandwidth"
    return format_table(result["title"], result["contenders"], columns, [note])
