"""Measures what a Ray actor adds to a request, beside a stage in the process or a local worker.

It starts a private Ray, which stays on loopback, in a process of its own.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from omni_core.api import Chunk, InputError, Request, Text
from omni_core.bench.light_stages import STEP_SECONDS, Echo, deploy_file
from omni_core.bench.scaling import scaling_suite
from omni_core.bench.suite import Result, SuiteRun
from omni_core.bench.worker import Worker
from omni_core.runtime.omni import Omni

_PLACES = {"in the process": "uni", "in a local worker": "mp", "on Ray": "ray"}
_ROUNDS = 9
_REQUESTS = 50
_CHUNKS = 500
_IDLE_ACTORS = 8
_IDLE_SECONDS = 20


class PacedEcho(Echo):
    """A PacedEcho emits its words at once, but waits a step before each negative number."""

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        for word in (request.prompt or "").split():
            if word.startswith("-"):  # As a model's steps do, these come one at a time.
                time.sleep(STEP_SECONDS)
            emit(self.chunk(word))


class _Driver:
    """Runs the same stage in each of the places."""

    def __init__(self, file: Path, platform: str) -> None:
        self._file = file
        self._platform = platform
        self._answered_wrongly = False

    def start(self) -> None:
        sys.path.append(str(self._file.parent))
        self._running = {place: self._open(executor) for place, executor in _PLACES.items()}

    def request(self) -> dict[str, float]:
        """Returns the milliseconds of a request, in each place."""
        return {
            place: statistics.median(self._ask(omni, number) for number in range(_REQUESTS)) * 1e3
            for place, omni in self._running.items()
        }

    def chunk(self) -> dict[str, float]:
        """Returns the microseconds of each chunk of a stream, in each place."""
        return {
            place: self._ask(omni, *range(_CHUNKS)) / _CHUNKS * 1e6
            for place, omni in self._running.items()
        }

    def cpu_time(self) -> dict[str, float]:
        """Returns microseconds of this process's CPU time, with its stage on Ray."""
        omni = self._running["on Ray"]
        requests = _cpu_microseconds(lambda: [self._ask(omni, n) for n in range(_REQUESTS)])
        paced_words = range(-_CHUNKS, 0)
        chunks = _cpu_microseconds(lambda: self._ask(omni, *paced_words))
        return {"a request": requests / _REQUESTS, "a chunk that comes alone": chunks / _CHUNKS}

    def idle(self) -> float:
        """Returns the microseconds of CPU time that each idle actor costs each second."""
        before = _cpu_microseconds(lambda: time.sleep(_IDLE_SECONDS))
        with self._open("ray", _IDLE_ACTORS):
            time.sleep(_IDLE_SECONDS / 2)  # Until the start has died down.
            after = _cpu_microseconds(lambda: time.sleep(_IDLE_SECONDS))
        return (after - before) / _IDLE_ACTORS / _IDLE_SECONDS

    def finish(self) -> float:
        """Closes the stages, and returns 1 if an answer was not its prompt."""
        for omni in self._running.values():
            omni.close()
        return float(self._answered_wrongly)

    def _open(self, executor: str, replicas: int = 1) -> Omni:
        return Omni(
            deploy=self._file,
            platform=self._platform,
            distributed_executor_backend=executor,
            ray_address="local" if executor == "ray" else None,
            num_replicas=replicas,
        )

    def _ask(self, omni: Omni, *numbers: int) -> float:
        """Returns the seconds that a request takes to echo these numbers, a chunk for each."""
        words = list(map(str, numbers))
        started = time.perf_counter()
        chunks = list(omni.stream(" ".join(words)))
        seconds = time.perf_counter() - started
        self._answered_wrongly |= [
            chunk.text for chunk in chunks if isinstance(chunk, Text)
        ] != words
        return seconds


def _cpu_microseconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1e6


def _run(run: SuiteRun) -> list[Result]:
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install `omni-core[ray]`.")
    with ExitStack() as stack:
        file = deploy_file(Path(stack.enter_context(tempfile.TemporaryDirectory())), PacedEcho)
        driver = stack.enter_context(closing(Worker(_Driver(file, run.platform))))
        driver.ask("start")
        driver.ask("request")
        requests, chunks, cpu_times = [], [], []
        for _ in range(run.rounds or _ROUNDS):
            requests.append(driver.ask("request"))
            chunks.append(driver.ask("chunk"))
            cpu_times.append(driver.ask("cpu_time"))
        idle = driver.ask("idle")
        error = driver.ask("finish")
    costs = {name: (_median_of(cpu_times, name), "us") for name in cpu_times[0]}
    costs["an idle actor"] = idle, "us/s"
    return [
        _result("A request to a stage that does no work", requests, "ms") | {"error": error},
        _result(f"Each chunk of a stream of {_CHUNKS}", chunks, "us") | {"error": error},
        {"title": "Driver's CPU time on Ray", "measurements": costs, "ratios": {}, "error": error},
    ]


def _median_of(samples: list[dict[str, float]], name: str) -> float:
    return statistics.median(sample[name] for sample in samples)


def _result(title: str, samples: list[dict[str, float]], unit: str) -> Result:
    medians = {place: _median_of(samples, place) for place in _PLACES}
    in_process, worker, ray = medians.values()
    measurements = medians | {"what Ray adds": ray - in_process}
    return {
        "title": title,
        "measurements": {name: (value, unit) for name, value in measurements.items()},
        "ratios": {"Ray's time over a local worker's": ray / worker},
    }


SUITE = scaling_suite(_run)
