"""What an actor adds to a request, beside a stage in the process and one in a local worker.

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
from omni_core.bench.scaling import Row
from omni_core.bench.worker import Worker
from omni_core.runtime.omni import Omni

_PLACES = {"in the process": "uni", "in a local worker": "mp", "on Ray": "ray"}
_REQUESTS, _CHUNKS = 50, 500
_IDLE_ACTORS, _IDLE_SECONDS = 8, 20


class Prompt(Echo):
    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        for word in (request.prompt or "").split():
            if word.startswith("-"):  # As a model's steps do, these come one at a time.
                time.sleep(STEP_SECONDS)
            emit(self.chunk(word))


class _Driver:
    def __init__(self, file: Path, platform: str) -> None:
        self._file, self._platform, self._wrong = file, platform, False

    def start(self) -> None:
        sys.path.append(str(self._file.parent))
        self._running = {place: self._open(executor) for place, executor in _PLACES.items()}

    def request(self) -> dict[str, float]:
        return {
            place: statistics.median(self._ask(omni, number) for number in range(_REQUESTS)) * 1e3
            for place, omni in self._running.items()
        }

    def chunk(self) -> dict[str, float]:
        return {
            place: self._ask(omni, *range(_CHUNKS)) / _CHUNKS * 1e6
            for place, omni in self._running.items()
        }

    def work(self) -> dict[str, float]:
        """Microseconds of this process's CPU time, with its stage on Ray."""
        omni = self._running["on Ray"]
        requests = _cpu_time(lambda: [self._ask(omni, n) for n in range(_REQUESTS)])
        chunks = _cpu_time(lambda: self._ask(omni, *range(-_CHUNKS, 0)))
        return {"a request": requests / _REQUESTS, "a chunk that comes alone": chunks / _CHUNKS}

    def idle(self) -> float:
        """The same for each further actor, each second."""
        before = _cpu_time(lambda: time.sleep(_IDLE_SECONDS))
        with self._open("ray", _IDLE_ACTORS):
            time.sleep(_IDLE_SECONDS / 2)  # Until the start has died down.
            after = _cpu_time(lambda: time.sleep(_IDLE_SECONDS))
        return (after - before) / _IDLE_ACTORS / _IDLE_SECONDS

    def finish(self) -> float:
        """1 if an answer was not its prompt."""
        for omni in self._running.values():
            omni.close()
        return float(self._wrong)

    def _open(self, executor: str, replicas: int = 1) -> Omni:
        return Omni(
            deploy=self._file,
            platform=self._platform,
            distributed_executor_backend=executor,
            ray_address="local" if executor == "ray" else None,
            num_replicas=replicas,
        )

    def _ask(self, omni: Omni, *numbers: int) -> float:
        words = list(map(str, numbers))
        started = time.perf_counter()
        chunks = list(omni.stream(" ".join(words)))
        seconds = time.perf_counter() - started
        self._wrong |= [chunk.text for chunk in chunks if isinstance(chunk, Text)] != words
        return seconds


def _cpu_time(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1e6


def run(platform: str, rounds: int | None) -> list[Row]:
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install `omni-core[ray]`.")
    with ExitStack() as stack:
        file = deploy_file(Path(stack.enter_context(tempfile.TemporaryDirectory())), Prompt)
        driver = stack.enter_context(closing(Worker(_Driver(file, platform))))
        driver.ask("start")
        driver.ask("request")
        samples = [tuple(map(driver.ask, ("request", "chunk", "work"))) for _ in range(rounds or 9)]
        idle, error = driver.ask("idle"), driver.ask("finish")
    requests, chunks, works = zip(*samples, strict=True)
    costs = {name: (statistics.median(own[name] for own in works), "us") for name in works[0]}
    costs["an idle actor"] = idle, "us/s"
    return [
        _row("A request to a stage that does no work", requests, "ms") | {"error": error},
        _row(f"Each chunk of a stream of {_CHUNKS}", chunks, "us") | {"error": error},
        {"title": "Driver's CPU time on Ray", "measurements": costs, "ratios": {}, "error": error},
    ]


def _row(title: str, samples: tuple[dict[str, float], ...], unit: str) -> Row:
    medians = {place: statistics.median(own[place] for own in samples) for place in _PLACES}
    alone, worker, ray = medians.values()
    measurements = medians | {"what Ray adds": ray - alone}
    return {
        "title": title,
        "measurements": {name: (value, unit) for name, value in measurements.items()},
        "ratios": {"Ray's time over a local worker's": ray / worker},
    }
