"""Measures what the driver spends on routing and supervision, with stages that do no work.

Each number of replicas has a process, so that its CPU time is its own. A deploy file puts replicas
in workers; here they are in that process, behind the same `Pipeline`, `RequestGroup` and `Pool`.
"""

import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from omni_core.api import Chunk, Request, Text
from omni_core.bench.light_stages import Echo, deploy_file
from omni_core.bench.scaling import scaling_suite
from omni_core.bench.suite import Result
from omni_core.bench.worker import Worker
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.pipeline import Pipeline
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.request_group import RequestGroup

_REPLICA_COUNTS = (2, 100, 1000)
_ROUNDS = 7
_REQUESTS = 400
_CHUNKS = 4000
_CLIENTS = 8
_IDLE_SECONDS = 1
_HOLD = "hold"
_COSTS = {
    "request": ("Driver's CPU time for a request", "us"),
    "busy": ("Driver's CPU time for a request, while every other replica has one", "us"),
    "chunk": ("Driver's CPU time for each further chunk", "us"),
    "rate": (f"Driver's throughput, from {_CLIENTS} clients", "requests/s"),
    "idle": ("Driver's CPU time for idle supervision", "us/s"),
}


class Instant(Echo):
    """An Instant emits its words at once. For the prompt "hold", it first waits to be released."""

    concurrency = 1
    # Shared by every replica.
    holding = threading.Semaphore(0)
    released = threading.Event()

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        if request.prompt == _HOLD:
            self.holding.release()
            self.released.wait()
        for word in (request.prompt or "").split():
            emit(self.chunk(word))


class _Driver:
    """Runs a pipeline with so many replicas. It has a method to measure each of `_COSTS`."""

    def __init__(self, file: Path, platform: str, count: int) -> None:
        self._file = file
        self._platform = platform
        self._count = count
        self._answered_wrongly = False

    def start(self) -> None:
        sys.path.append(str(self._file.parent))
        backend = open_platform(self._platform).backend
        deployment = resolve_deployment(
            None, self._file, {}, backend, kinds_of=kinds_of, device_count=1
        )
        stage = replace(deployment.stages[0], replicas=((),) * self._count)
        self._pipeline = Pipeline(replace(deployment, stages=(stage,)), backend, served=True)

    def request(self) -> float:
        started = time.process_time()
        for number in range(_REQUESTS):
            self._ask(number)
        return (time.process_time() - started) / _REQUESTS * 1e6

    def busy(self) -> float:
        Instant.released.clear()
        waiting = []
        for _ in range(self._count - 1):
            waiting.append(self._submit(_HOLD))
            Instant.holding.acquire()
        cost = self.request()
        Instant.released.set()
        for group in waiting:
            self._read(group, _HOLD)
        return cost

    def chunk(self) -> float:
        started = time.process_time()
        self._ask(*range(_CHUNKS))
        return (time.process_time() - started) / _CHUNKS * 1e6

    def rate(self) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(_CLIENTS) as clients:
            list(clients.map(self._ask, range(_REQUESTS)))
        return _REQUESTS / (time.perf_counter() - started)

    def idle(self) -> float:
        started = time.process_time()
        time.sleep(_IDLE_SECONDS)
        return (time.process_time() - started) / _IDLE_SECONDS * 1e6

    def error(self) -> float:
        """Returns 1 if an answer was not its prompt, or a replica was never chosen."""
        used = sum(replica.served > 0 for replica in self._pipeline.pools[0].live)
        return float(self._answered_wrongly or used != self._count)

    def _ask(self, *words: int) -> None:
        prompt = " ".join(map(str, words))
        self._read(self._submit(prompt), prompt)

    def _submit(self, prompt: str) -> RequestGroup:
        _, runs = self._pipeline.prepare([Request(seed=0, prompt=prompt)], 0)
        group = self._pipeline.create_group(runs)
        group.start()
        return group

    def _read(self, group: RequestGroup, prompt: str) -> None:
        words = [chunk.text for chunk in iter(group.take, None) if isinstance(chunk, Text)]
        self._answered_wrongly |= words != prompt.split()


def measure(platform: str, rounds: int, counts: Sequence[int] = _REPLICA_COUNTS) -> list[Result]:
    """Returns a result for each of the driver's costs, at each number of replicas."""
    costs = {cost: {count: list[float]() for count in counts} for cost in _COSTS}
    with ExitStack() as stack:
        file = deploy_file(Path(stack.enter_context(tempfile.TemporaryDirectory())), Instant)
        drivers = {
            count: stack.enter_context(closing(Worker(_Driver(file, platform, count))))
            for count in counts
        }
        for driver in drivers.values():
            driver.ask("start")
            driver.ask("request")
        for _ in range(rounds):
            for cost, samples in costs.items():
                for count, driver in drivers.items():
                    samples[count].append(driver.ask(cost))
        error = max(driver.ask("error") for driver in drivers.values())
    return [_result(cost, samples) | {"error": error} for cost, samples in costs.items()]


def _result(cost: str, samples: dict[int, list[float]]) -> Result:
    title, unit = _COSTS[cost]
    medians = {count: statistics.median(values) for count, values in samples.items()}
    fewest, *others = medians
    measurements = {f"{count:,} replicas": (value, unit) for count, value in medians.items()}
    if cost == "idle":
        slope = (medians[others[-1]] - medians[fewest]) / (others[-1] - fewest)
        measurements["each further replica"] = slope, unit
    ratios = {f"{count:,} over {fewest}": medians[count] / medians[fewest] for count in others}
    return {"title": title, "measurements": measurements, "ratios": ratios}


SUITE = scaling_suite(lambda run: measure(run.platform, run.rounds or _ROUNDS))
