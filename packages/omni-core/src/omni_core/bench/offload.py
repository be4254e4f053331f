"""Measures layer offload beside resident weights, and beside diffusers' group offload to disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_core.bench.memory import (
    MemorySession,
    folder_on_disk,
    in_worker,
    memory_table,
    race_for_memory,
)
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.worker import Run
from omni_core.integrations.optimize import optimize

_ROUNDS = 7


@dataclass(frozen=True, kw_only=True)
class OffloadWorkload:
    """An OffloadWorkload is a transformer for the suites offload, allgather and device-offload.

    It is sent to other processes, so its functions must be picklable.
    """

    build: Callable[[int, int], Any]
    """Returns a seeded diffusers model with so many heads and so many blocks."""
    load: Callable[[Path], Any]
    """Loads one that has been saved."""
    step: Callable[[Any, int, torch.device], Callable[[], Tensor]]
    """Given a model, a number of tokens and a device, returns one denoising step."""
    pipeline_class: str
    """The name of its pipeline in diffusers, which is imported before memory is counted."""
    heads: int
    layers: int
    """The suites offload and allgather build it with these numbers of heads and blocks."""

    def save(self, folder: Path) -> int:
        """Saves the model with `heads` and `layers`, and returns the bytes of its weights."""
        model = self.build(self.heads, self.layers)
        model.save_pretrained(folder)
        return sum(weight.nbytes for weight in model.parameters())


def _load(
    workload: OffloadWorkload, folder: Path, contender: str, tokens: int, platform: str
) -> Run:
    model = workload.load(folder / "transformer")
    cpu = torch.device("cpu")
    if contender == "diffusers":
        disk = str(folder / f"groups-{tokens}")
        model.enable_group_offload(cpu, cpu, num_blocks_per_group=1, offload_to_disk_path=disk)
    else:
        optimize(model, platform=platform, offload="layer" if contender == "omni" else None)
    step = workload.step(model, tokens, cpu)
    return lambda: {"output": step()}


def _measure(workload: OffloadWorkload, folder: Path, run: SuiteRun) -> Iterator[Result]:
    weight_bytes = in_worker(partial(workload.save, folder / "transformer"), run.threads)
    for tokens in (1024, 256):
        sessions = {}
        for contender in ("resident", "omni", "diffusers"):
            load = partial(_load, workload, folder, contender, tokens, run.platform)
            sessions[contender] = MemorySession(load, run.threads, [workload.pipeline_class])
        yield {
            "title": f"layer offload, {weight_bytes / 1e9:.2f} GB transformer, {tokens} tokens",
            "weight_bytes": weight_bytes,
            "max_error": 1e-12,
            "contenders": race_for_memory(sessions, run.rounds or _ROUNDS, warm_up=True),
        }


def _run(run: SuiteRun) -> Iterator[Result]:
    for workload in run.workloads:
        with folder_on_disk() as folder:
            yield from _measure(workload, folder, run)


SUITE = Suite(run=_run, table=memory_table)
