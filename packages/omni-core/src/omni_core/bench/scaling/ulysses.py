"""Times two Ulysses ranks beside one rank, and beside diffusers' context parallelism on two."""

import copy
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.bench.scaling import scaling_suite, worst_error
from omni_core.bench.suite import Result, SuiteRun
from omni_core.bench.tables import MIB
from omni_core.bench.worker import rank_workers
from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.distributed import ulysses
from omni_core.integrations.optimize import optimize
from omni_core.internals.bench_peers import enable_context_parallel_on_cpu
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh, join
from omni_core.plugin import InputError
from omni_core.runtime.executors.placement import visible_cores

_RANKS = 2
_ROUNDS = 5
_ONE = "one rank"
_TWO = "two ranks"
_PEER = "diffusers, two ranks"
_BOTH = "one rank's work on both at once"  # Cores slow each other, even with no exchange.


@dataclass(frozen=True)
class UlyssesWorkload:
    """A UlyssesWorkload is a diffusers transformer that both omni and diffusers can split."""

    description: str
    """Completes "One step of ..."."""
    build: Callable[[], tuple[Any, Sequence[Tensor]]]
    """Returns the model and its inputs, drawn from torch's generator. It must be picklable."""


class _MeteredGroup(RankGroup):
    """Counts the bytes that this rank sends, and its time in collectives, waits included."""

    seconds = 0.0
    sent_bytes = 0
    synchronize: Callable[[], None]

    def all_gather(self, output: Tensor, shard: Tensor, *rest: Any) -> Any:
        self.sent_bytes += shard.nbytes
        return self._timed(super().all_gather, output, shard, *rest)

    def all_to_all(self, output: Tensor, shards: Tensor, *sizes: Any) -> Any:
        _, shard_sizes = sizes
        self.sent_bytes += shards.nbytes - shard_sizes[self.rank] * shards.itemsize
        return self._timed(super().all_to_all, output, shards, *sizes)

    def _timed(self, collective: Callable[..., Any], *args: Any) -> None:
        self.synchronize()
        started = perf_counter()
        collective(*args)
        self.synchronize()
        self.seconds += perf_counter() - started


@dataclass
class _RankSession:
    workload: UlyssesWorkload
    platform: str
    assignment: RankAssignment

    def start(self) -> None:
        """Joins the other rank, and builds each contender."""
        rank = self.assignment.rank
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        if hasattr(os, "sched_setaffinity"):  # gloo's threads start later, and share this core.
            cores = visible_cores()
            os.sched_setaffinity(0, [cores[rank % len(cores)]])
        selector = open_platform(self.platform)
        device = selector.platform.device()
        if device.type != "cpu":
            torch.accelerator.set_device_index(rank)
        mesh = join(Parallel(ulysses=_RANKS), self.assignment, selector.backend.collective_backend)
        self._control = mesh.control
        self._metered = _MeteredGroup(mesh.ulysses.members, rank, mesh.ulysses.process_group)
        self._metered.synchronize = selector.platform.synchronize

        torch.manual_seed(0)
        stock, inputs = self.workload.build()
        stock = stock.eval().to(device)
        self._inputs = [tensor.to(device) for tensor in inputs]
        self._models = {
            name: optimize(copy.deepcopy(stock), platform=self.platform) for name in (_ONE, _TWO)
        }
        ulysses.install(None, {"transformer": self._models[_TWO]}, Mesh(ulysses=self._metered))
        self._models[_BOTH] = self._models[_ONE]
        if device.type == "cpu":  # The peer's mesh is made of the default group, which is gloo's.
            enable_context_parallel_on_cpu(stock, rank, _RANKS)
            self._models[_PEER] = stock
        self._seconds: dict[str, list[float]] = {name: [] for name in self._models}
        self._collective_seconds: list[float] = []
        self._errors: list[float] = []

    def time_round(self) -> None:
        """Times one step of each contender, in the opposite order to the last round's."""
        self._metered.seconds = 0.0
        self._metered.sent_bytes = 0
        outputs: dict[str, Tensor] = {}
        is_odd_round = len(self._collective_seconds) % 2
        for name in reversed(self._models) if is_odd_round else self._models:
            self._seconds[name].append(self._time_step(name, outputs))
        self._collective_seconds.append(self._metered.seconds)
        if self.assignment.rank == 0:  # Only this rank has the reference.
            arrays = {name: output.double().numpy(force=True) for name, output in outputs.items()}
            self._errors.append(worst_error(arrays.values(), arrays[_ONE]))

    def _time_step(self, name: str, outputs: dict[str, Tensor]) -> float:
        self._barrier()
        started = perf_counter()
        if name != _ONE or self.assignment.rank == 0:
            outputs[name] = self._models[name](*self._inputs, return_dict=False)[0]
        self._metered.synchronize()
        if name == _BOTH:
            self._barrier()
        return perf_counter() - started

    def _barrier(self) -> None:
        self._control.all_gather_values(None)

    def result(self) -> Result:
        """Returns the figures of every round but the warm-up. Only rank 0's are complete."""
        seconds = {name: times[1:] for name, times in self._seconds.items()}

        def speedup(name: str, baseline: str) -> float:
            pairs = zip(seconds[baseline], seconds[name], strict=True)
            return statistics.median(before / after for before, after in pairs)

        timings = seconds | {"in collectives, waits included": self._collective_seconds[1:]}
        measurements = {
            name: (1000 * statistics.median(times), "ms") for name, times in timings.items()
        }
        measurements["sent by each rank"] = self._metered.sent_bytes / MIB, "MiB"
        ratios = {"two ranks' speed over one's": speedup(_TWO, _ONE)}
        if _PEER in seconds:
            ratios["two ranks' speed over diffusers'"] = speedup(_TWO, _PEER)
        ratios["ceiling: two unconnected ranks' over one's"] = _RANKS * speedup(_BOTH, _ONE)
        return {
            "title": f"One step of {self.workload.description}, one core a rank",
            "measurements": measurements,
            "ratios": ratios,
            "error": float(np.max(self._errors, initial=0)),
        }


def compare(workload: UlyssesWorkload, platform: str, rounds: int) -> Result:
    """Returns the time of one step of the workload on one rank and on two."""
    selector = open_platform(platform)
    if selector.backend.device_type != "cpu" and selector.platform.device_count() < _RANKS:
        raise InputError("Two ranks need two devices. Pass `--platform cpu` to use two cores.")
    with tempfile.TemporaryDirectory() as folder:
        sessions = []
        for rank in range(_RANKS):
            assignment = RankAssignment(rank=rank, rendezvous=f"file://{folder}/store")
            sessions.append(_RankSession(workload, platform, assignment))
        with rank_workers(sessions) as ask_ranks:
            ask_ranks("start")
            for _ in range(1 + rounds):  # The first warms up.
                ask_ranks("time_round")
            result: Result = ask_ranks("result")[0]
    return result


def _run(run: SuiteRun) -> Iterator[Result]:
    for workload in run.workloads:
        yield compare(workload, run.platform, run.rounds or _ROUNDS)


SUITE = scaling_suite(_run)
