"""Measures two ranks' host memory for a transformer: resident, offloaded by rank, and gathered.

Memory is what the system reports for each rank between calls. Pages that are mapped from the
checkpoint are listed apart, since ranks on one machine share them and the system can drop them.
On a CPU, rank-local offload reads from that file and so holds next to nothing; on an accelerator it
pins every block on every rank.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from omni_core.bench.memory import folder_on_disk
from omni_core.bench.offload import OffloadWorkload
from omni_core.bench.scaling import scaling_suite, worst_error
from omni_core.bench.suite import Result, SuiteRun
from omni_core.bench.tables import MIB
from omni_core.bench.worker import rank_workers
from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.config.settings import resolve
from omni_core.integrations import features
from omni_core.integrations.routing import route
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import join
from omni_core.weights.memory.heap import trim
from omni_core.weights.offload.strategies import start_request

_TOKENS = 256
_RANKS = 2
_ROUNDS = 5
_OFFLOADS = {
    "resident": "none",
    "rank-local": "layer",
    "all-gather": {"mode": "layer", "layer_options": {"dit": {"weight_transfer": "allgather"}}},
}


class _HostBytes(NamedTuple):
    private: int
    mapped: int


@dataclass
class _RankSession:
    workload: OffloadWorkload
    folder: Path
    platform: str
    rank: int

    def join(self) -> None:
        """Joins the other rank, and warms the libraries up."""
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        selector = open_platform(self.platform)
        self._platform = selector.platform
        if self._platform.device().type != "cpu":
            torch.accelerator.set_device_index(self.rank)
        assignment = RankAssignment(rank=self.rank, rendezvous=f"file://{self.folder}/ranks")
        # VAE parallelism gives two ranks that both run all of the transformer.
        self._mesh = join(Parallel(vae=_RANKS), assignment, selector.backend.collective_backend)
        self._load("none", "warm")  # So that no contender counts the libraries' first-use memory.
        self._steps: dict[str, Callable[[], torch.Tensor]] = {}

    def load_next(self) -> _HostBytes:
        """Loads the next contender, and returns the memory that it adds."""
        name = list(_OFFLOADS)[len(self._steps)]
        before = _host_bytes()
        self._steps[name] = self._load(_OFFLOADS[name], "transformer")
        after = _host_bytes()
        return _HostBytes(after.private - before.private, after.mapped - before.mapped)

    def time(self) -> dict[str, tuple[float, Any]]:
        """Returns the seconds and the output of one step of each contender."""
        results = {}
        for name, step in self._steps.items():
            self._mesh.control.all_gather_values(None)  # A barrier.
            started = time.perf_counter()
            output = step().cpu().numpy()
            results[name] = time.perf_counter() - started, output
        return results

    def _load(self, offload: object, subfolder: str) -> Callable[[], torch.Tensor]:
        model = self.workload.load(self.folder / subfolder)
        settings = resolve({"platform": self.platform, "offload": offload})
        components = {"transformer": model}
        route(model, settings)
        features.place_weights(
            model,
            components,
            settings.offload,
            self._platform,
            has_step_cache=False,
            ranks=self._mesh.weights,
        )
        step = self.workload.step(model, _TOKENS, self._platform.device())
        step()
        start_request(components)  # Drops the block that was prefetched.
        return step


def _host_bytes() -> _HostBytes:
    trim()
    info = psutil.Process().memory_info()
    mapped = getattr(info, "shared", 0)  # Only Linux tells them apart.
    return _HostBytes(info.rss - mapped, mapped)


def compare(workload: OffloadWorkload, platform: str, rounds: int) -> Result:
    """Returns the memory and the time of each way to hold the workload's weights."""
    with folder_on_disk() as folder:
        workload.build(workload.heads, 1).save_pretrained(folder / "warm")
        weight_bytes = workload.save(folder / "transformer")
        sessions = [_RankSession(workload, folder, platform, rank) for rank in range(_RANKS)]
        with rank_workers(sessions) as ask_ranks:
            ask_ranks("join")
            memory = {name: max(ask_ranks("load_next"), key=sum) for name in _OFFLOADS}
            runs = []
            for _ in range(rounds):
                runs += ask_ranks("time")

    measurements = {"weights": (weight_bytes / MIB, "MiB")}
    seconds = {}
    outputs = []
    for name in _OFFLOADS:
        seconds[name] = statistics.median(run[name][0] for run in runs)
        outputs += [run[name][1] for run in runs]
        measurements[f"{name}, private"] = memory[name].private / MIB, "MiB"
        measurements[f"{name}, mapped from the file"] = memory[name].mapped / MIB, "MiB"
        measurements[f"{name}, a call"] = seconds[name] * 1000, "ms"
    ratios = {"all-gather's host memory over the weights": sum(memory["all-gather"]) / weight_bytes}
    for name in ("resident", "rank-local"):
        ratios[f"all-gather's time over {name}'s"] = seconds["all-gather"] / seconds[name]
    return {
        "title": f"Host memory on the fuller of {_RANKS} ranks: a transformer at {_TOKENS} tokens",
        "measurements": measurements,
        "ratios": ratios,
        "error": worst_error(outputs, outputs[0]),
    }


def _run(run: SuiteRun) -> Iterator[Result]:
    for workload in run.workloads:
        yield compare(workload, run.platform, run.rounds or _ROUNDS)


SUITE = scaling_suite(_run)
