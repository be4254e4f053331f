"""Measures the host's time for one denoiser step, stock and optimized, with no accelerator.

An accelerator computes while the host goes on, so the host's share of a step is Python and
launches. Here a model has its real layers and tiny widths, and runs on one CPU thread, where an
operator costs little more than its dispatch. The platform has an accelerator's set of kernels, and
each of them runs the torch operators that it would replace, or for RoPE one in place of several.
So both sides pay alike for a launch, and the difference is omni's own work.

That leaves out what a kernel's own wrapper and launcher cost. So a package can offer dry kernels,
which do all of a launch's work on the host and compute nothing. Each step is timed with those too.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import Attention, GroupNormSilu, Kernel, Limits, RmsNormalization, Rope
from omni_core.bench.suite import (
    Result,
    Suite,
    SuiteRun,
    interleave,
    relative_error,
    summarize_times,
)
from omni_core.bench.tables import Columns, format_table
from omni_core.bench.worker import Worker
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize
from omni_core.kernels import reference
from omni_core.kernels.platforms import substitute
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.kernels.selection import Selector
from omni_core.plugin.errors import OmniError

_PLATFORM = "host-time"
_DRY_KERNELS_GROUP = "omni.dry_kernels"
_ROUNDS = 60
_WARM_UP_STEPS = 3
_FUSED_OPERATORS = ("rms_norm", "rope", "swiglu", "scaled_residual", "group_norm_silu")

_Functions = dict[str, Callable[[Any], Tensor]]


class HostTimeWorkload(NamedTuple):
    """A denoiser with its real number of layers, and the least widths that it can have."""

    title: str
    build: Callable[[], tuple[nn.Module, dict[str, Any]]]
    """Returns the model, and the keyword arguments of one step."""


def _attention(call: Attention) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (call.query, call.key, call.value))
    output = functional.scaled_dot_product_attention(query, key, value, scale=call.scale)
    return output.transpose(1, 2)


def _rms_norm(call: RmsNormalization) -> Tensor:
    return functional.rms_norm(call.input, call.input.shape[-1:], call.weight, call.epsilon)


def _rope(call: Rope) -> Tensor:
    """Costs a norm and one more launch. It leaves out the sines, so it is only for timing."""
    x = call.input
    if call.epsilon is not None:
        x = functional.rms_norm(x, x.shape[-1:], call.weight, call.epsilon)
    return x * call.cos.unsqueeze(2)


def _group_norm_silu(call: GroupNormSilu) -> Tensor:
    norm = call.norm
    normed = functional.group_norm(call.input, norm.groups, norm.weight, norm.bias, norm.epsilon)
    return functional.silu(normed)


class _AcceleratorOnHost(reference.ReferencePlatform):
    """Offers the kinds of kernel that a GPU's backend does. None is proven, as none is there."""

    def __init__(self) -> None:
        self.functions: _Functions = {
            operator: reference.KERNELS[operator].load() for operator in _FUSED_OPERATORS
        }
        self.functions |= {
            "attention": _attention,
            "rms_norm": _rms_norm,
            "group_norm_silu": _group_norm_silu,
        }

    def kernels(self) -> Sequence[Kernel]:
        fused = Limits(
            dtypes={torch.float32},
            features={"mixed_dtypes", "norm", "interleaved", "partial", "sample_tables"},
        )
        attention = Limits(
            dtypes={torch.float32}, max_head_dim=256, views=True, alignment=16, segments=True
        )
        quantized_only = Kernel(
            name="int8_linear",
            operator="linear",
            load=lambda: reference.KERNELS["linear"].load(),
            limits=Limits(dtypes={torch.float32}, features={"int8_weight", "stacked", "silu"}),
            declines=lambda problem: None if "int8_weight" in problem.features else "not quantized",
        )
        kernels = [self._kernel(operator, fused) for operator in _FUSED_OPERATORS]
        return [self._kernel("attention", attention), *kernels, quantized_only]

    def _kernel(self, operator: str, limits: Limits) -> Kernel:
        def launch(call: Any) -> Tensor:
            return self.functions[operator](call)

        return Kernel(name=operator, operator=operator, load=lambda: launch, limits=limits)


class StepPair(NamedTuple):
    """One model's step, stock and optimized, warmed up and ready to be timed or counted."""

    steps: Mapping[str, Callable[[], Any]]
    error: float
    """Between their outputs, while every kernel still computed its operator in full."""
    kernel_calls: Mapping[str, int]
    """Those of one optimized step."""


@contextmanager
def step_pair(workload: HostTimeWorkload, dry_kernels: Sequence[Kernel] = ()) -> Iterator[StepPair]:
    """Builds a workload's two steps, which can be called inside the `with` block.

    Any `dry_kernels` take over the fused operators, once the outputs have been compared.
    """
    platform = _AcceleratorOnHost()
    selector = Selector(replace(REFERENCE, name=_PLATFORM), platform)
    with substitute(selector), torch.no_grad():
        torch.manual_seed(0)
        stock, arguments = workload.build()
        optimized = optimize(copy.deepcopy(stock.eval()), platform=_PLATFORM)
        steps = {"stock": partial(stock, **arguments), "omni": partial(optimized, **arguments)}
        error = relative_error(steps["omni"]()[0].numpy(), steps["stock"]()[0].numpy())
        calls = kernel_calls(optimized)
        platform.functions["rope"] = _rope  # It has passed its first-use checks by now.
        for kernel in dry_kernels:
            if kernel.operator in _FUSED_OPERATORS:
                platform.functions[kernel.operator] = kernel.load()
        yield StepPair(steps, error, calls)


def function_calls(step: Callable[[], Any]) -> int:
    """Returns how many functions a step calls from Python, whether they are in Python or in C."""
    count = 0

    def note(frame: object, event: str, argument: object) -> None:
        nonlocal count
        count += event in ("call", "c_call")

    earlier = sys.getprofile()
    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(earlier)
    return count


def _seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _measure(workload: HostTimeWorkload, rounds: int, dry_kernels: Sequence[Kernel] = ()) -> Result:
    with step_pair(workload, dry_kernels) as pair:
        timers = {name: partial(_seconds, step) for name, step in pair.steps.items()}
        interleave(timers, _WARM_UP_STEPS)
        times = interleave(timers, rounds)
        rows = {
            name: summarize_times(times[name]) | {"function_calls": function_calls(step)}
            for name, step in pair.steps.items()
        }
    rows["omni"]["error"] = pair.error
    ratios = [ours / stock for ours, stock in zip(times["omni"], times["stock"], strict=True)]
    ratio = summarize_times(ratios)
    return {
        "title": workload.title,
        "contenders": rows,
        "ratio": ratio["median_s"],
        "ratio_spread": ratio["spread"],
        "kernel_calls": dict(pair.kernel_calls),
    }


@dataclass
class _DrySession:
    """Times the steps with one package's dry kernels, which may take over their process."""

    package: str
    workloads: Sequence[HostTimeWorkload]
    rounds: int

    def measure(self) -> list[Result]:
        try:
            kernels = metadata.entry_points(group=_DRY_KERNELS_GROUP)[self.package].load()()
        except (ImportError, OmniError) as error:
            print(f"[host-time] {self.package}'s launches are left out: {error}", file=sys.stderr)
            return []
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # Unwritten outputs may hold denormals, which are slow.
        return [
            _measure(workload, self.rounds, kernels)
            | {"title": f"{workload.title}, with {self.package}'s launches"}
            for workload in self.workloads
        ]


def _run(run: SuiteRun) -> Iterator[Result]:
    rounds = run.rounds or _ROUNDS
    torch.set_num_threads(1)
    try:
        for workload in run.workloads:
            yield _measure(workload, rounds)
    finally:
        torch.set_num_threads(run.threads)
    for package in sorted(metadata.entry_points(group=_DRY_KERNELS_GROUP).names):
        with closing(Worker(_DrySession(package, run.workloads, rounds))) as worker:
            yield from worker.ask("measure")


def _table(result: Result) -> str:
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.1f} ms",
        "spread": lambda row: f"{row['spread']:.0%}",
        "function calls": lambda row: f"{row['function_calls']:,}",
    }
    calls = ", ".join(f"{name} {count}" for name, count in sorted(result["kernel_calls"].items()))
    notes = [
        f"omni takes {result['ratio']:.2f}x stock's time (spread {result['ratio_spread']:.0%})",
        f"calls of a step, by kernel: {calls}",
        "on one CPU thread, without graphs; no accelerator was used",
    ]
    return format_table(result["title"], result["contenders"], columns, notes)


SUITE = Suite(run=_run, table=_table, cpu_only=False)
