"""Times a tensor's way from one worker process to the next, through the whole runtime."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.api import Chunk, Request, StageSetup, Tensors, Text
from omni_core.bench.light_stages import LightStage, deploy_file
from omni_core.bench.suite import Result
from omni_core.bench.worker import Run
from omni_core.runtime.omni import Omni

BYTES = 64 * 2**20


def _payload() -> torch.Tensor:
    return torch.arange(BYTES // 4, dtype=torch.int32)


class Sender(LightStage):
    """A Sender emits a large tensor, with the time at which it was sent."""

    def __init__(self, setup: StageSetup) -> None:
        self._payload = _payload()

    @property
    def makes(self) -> type[Chunk]:
        return Tensors

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        sent = torch.tensor(time.monotonic_ns())
        emit(Tensors(sample=0, tensors={"payload": self._payload, "sent": sent}))


class Receiver(LightStage):
    """A Receiver reports how long the tensor took to arrive, and whether it is intact."""

    streams_input = True

    def __init__(self, setup: StageSetup) -> None:
        self._expected = _payload()

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        chunk: Any = next(iter(request.upstream or ()))
        seconds = (time.monotonic_ns() - int(chunk.tensors["sent"])) / 1e9
        intact = torch.equal(chunk.tensors["payload"], self._expected)
        emit(Text(sample=0, text=json.dumps({"seconds": seconds, "output": intact})))


def between_workers(folder: Path, platform: str) -> Run:
    """Starts a sender and a receiver, each in its own worker process."""
    file = deploy_file(folder, Sender, Receiver)
    sys.path.append(str(folder))
    omni = Omni(deploy=file, platform=platform, distributed_executor_backend="mp")
    return lambda: dict(json.loads(omni.generate()[0].text or ""))


def memory_copy() -> Run:
    """Prepares a plain copy of as many bytes, within one process."""
    source, target = _payload().numpy(), _payload().numpy()

    def run() -> Result:
        started = time.perf_counter()
        np.copyto(target, source)
        return {"seconds": time.perf_counter() - started, "output": np.array_equal(source, target)}

    return run
