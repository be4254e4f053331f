"""Measures how many tokens a second pass through one driver, from text stages with no model.

The workers are real processes. Each runs the text stage's own code from the engine to `emit`, on an
engine whose steps cost nothing. The consumers read `AsyncOmni.stream`, and check every token.

An engine needs a permit for each step, which the consumers give as they receive whole steps. That
bounds the backlog, so that passing on many steps at once cannot flatter the figure.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil

from omni_core.api import Chunk, InputError, Request, StageSetup, StageSpec, Text
from omni_core.bench.light_stages import deploy_file
from omni_core.bench.scaling import scaling_suite
from omni_core.bench.suite import Result, SuiteRun
from omni_core.runtime.async_omni import AsyncOmni
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.engine import Deliver, Sampling, TokenDelivery
from omni_core.stages.text.output import OutputThread, SampleDecoder
from omni_core.stages.text.stage import TextStage

_WORKERS = 2
_STREAMS_PER_WORKER = 32
_STEPS = 200
_SECONDS = 20
"""Without `--rounds`, new rounds begin for this long."""
_LONE_REQUESTS = 200
_WORDS = [f" w{token}" for token in range(1009)]


def _token_at(seed: int, step: int) -> int:
    """Returns a stream's token. No two streams have the same one at any step."""
    return (seed + 97 * step) % len(_WORDS)


def _decode(tokens: list[int]) -> str:
    return "".join([_WORDS[token] for token in tokens])


class _LightEngine:
    """Gathers a batch, and then delivers one token to each of its sequences at each step."""

    def __init__(self, permits: Path) -> None:
        os.mkfifo(permits)
        self._permits = os.open(permits, os.O_RDWR)
        self._waiting: SimpleQueue[tuple[int, Sampling, Deliver]] = SimpleQueue()
        threading.Thread(target=self._serve, name="light-engine", daemon=True).start()

    def submit(self, batch_size: int, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        self._waiting.put((batch_size, sampling, deliver))
        return lambda: None

    def _serve(self) -> None:
        while True:
            batch = [self._waiting.get()]
            batch_size, first_sampling, _ = batch[0]
            batch += [self._waiting.get() for _ in range(batch_size - 1)]
            for step in range(first_sampling.max_tokens):
                if batch_size > 1:
                    os.read(self._permits, 1)
                ending = "length" if step == first_sampling.max_tokens - 1 else None
                for _, sampling, deliver in batch:
                    deliver(TokenDelivery((_token_at(sampling.seed, step),), ending))


class LightText(TextStage):
    """A LightText is the text stage, with a list of words for a tokenizer and no model."""

    concurrency = _STREAMS_PER_WORKER
    options = ("steps", "batch_size", "only_calls_emit")

    def __init__(self, setup: StageSetup) -> None:
        folder = setup.settings["engine_extras"]["folder"]
        self._light_engine = _LightEngine(Path(folder, f"permits-{os.getpid()}"))
        self._output_thread = OutputThread()

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        pass

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        pass

    def check(self, request: Request) -> None:
        pass

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        options: Mapping[str, Any] = request.options
        submit = partial(self._light_engine.submit, options["batch_size"])
        # Given a plain function, the stage emits on each request's thread, as any stage may.
        self._answer(request, [0], submit, partial(emit) if options["only_calls_emit"] else emit)

    def failure(self) -> str | None:
        return None

    def effective(self) -> Mapping[str, Any]:
        return {}

    def close(self) -> None:
        self._output_thread.close()

    def _prepare(
        self, request: Request, prompt: list[int]
    ) -> tuple[Sampling, Callable[[], SampleDecoder]]:
        steps: Any = request.options["steps"]
        sampling = Sampling(seed=request.seed, max_tokens=steps)
        return sampling, lambda: SampleDecoder(Detokenizer(_decode, ()))


class _Load(NamedTuple):
    title: str
    steps_ahead: int
    """How many steps an engine may be ahead of the slowest consumer."""
    only_calls_emit: bool = False


_LOADS = (
    _Load("the text stage, at most 2 steps ahead of its readers", 2),
    _Load("a stage that only calls `emit`, at most 2 steps ahead", 2, only_calls_emit=True),
    _Load("the text stage, with engines that never wait", sys.maxsize),
)
_MESSAGES = "a worker's messages for each step"
_UNITS = {
    "received": "tokens/s",
    "the driver's CPU time for a token": "us",
    "the workers' CPU time for a token": "us",
    _MESSAGES: "messages",
    "in a chunk": "tokens",
}


class _Counters(NamedTuple):
    seconds: float
    driver_seconds: float
    worker_seconds: float
    worker_writes: float
    """The system's count of their `write` calls. A message is one, and so is a heartbeat."""

    @classmethod
    def now(cls, workers: Sequence[psutil.Process]) -> "_Counters":
        worker_seconds = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        writes = sum(worker.io_counters().write_count for worker in workers)
        return cls(time.perf_counter(), time.process_time(), worker_seconds, writes)


class _Round:
    """Reads every stream once. The clock starts when all have had their first token."""

    def __init__(
        self, omni: AsyncOmni, permits: Mapping[psutil.Process, int], load: _Load, steps: int
    ) -> None:
        self.is_wrong = False
        self._omni = omni
        self._permits = permits
        self._load = load
        self._steps = steps
        self._streams = len(permits) * _STREAMS_PER_WORKER
        self._received_by_step = [0] * steps
        self._permitted_steps = 0
        self._chunks = 0

    async def measure(self) -> dict[str, float]:
        """Returns a figure for each of `_UNITS`."""
        self._permit(1)
        await asyncio.gather(*map(self._read, range(self._streams)))
        used = _Counters(*(end - start for end, start in zip(self._end, self._start, strict=True)))
        tokens = sum(self._received_by_step[1:])
        figures = (
            tokens / used.seconds,
            used.driver_seconds / tokens * 1e6,
            used.worker_seconds / tokens * 1e6,
            used.worker_writes / len(self._permits) / (self._steps - 1),
            sum(self._received_by_step) / self._chunks,
        )
        return dict(zip(_UNITS, figures, strict=True))

    async def _read(self, seed: int) -> None:
        stream = self._omni.stream(
            seed=seed,
            steps=self._steps,
            batch_size=_STREAMS_PER_WORKER,
            only_calls_emit=self._load.only_calls_emit,
        )
        tokens: list[int] = []
        pieces = []
        async for chunk in stream:
            assert isinstance(chunk, Text)
            pieces.append(chunk.text)
            for token in chunk.tokens:
                step = len(tokens)
                tokens.append(token)
                self._received_by_step[step] += 1
                if self._received_by_step[step] == self._streams:
                    self._end_step(step)
        self._chunks += len(pieces)
        expected = [_token_at(seed, step) for step in range(self._steps)]
        self.is_wrong |= tokens != expected or "".join(pieces) != _decode(expected)

    def _end_step(self, step: int) -> None:
        if step == 0:
            self._start = _Counters.now(list(self._permits))
        if step == self._steps - 1:
            self._end = _Counters.now(list(self._permits))
        self._permit(min(step + 1 + self._load.steps_ahead, self._steps))

    def _permit(self, steps: int) -> None:
        """Lets each engine run until it has made this many steps."""
        if steps > self._permitted_steps:
            for descriptor in self._permits.values():
                os.write(descriptor, bytes(steps - self._permitted_steps))
            self._permitted_steps = steps


async def _lone_request(omni: AsyncOmni, seed: int) -> tuple[float, float, bool]:
    """Returns the seconds to a request's only token, and to its end, and whether it was wrong."""
    started = time.perf_counter()
    stream = omni.stream(seed=seed, steps=1, batch_size=1, only_calls_emit=False)
    arrivals: list[tuple[float, Any]] = [(time.perf_counter(), chunk) async for chunk in stream]
    is_wrong = [chunk.tokens for _, chunk in arrivals] != [(_token_at(seed, 0),)]
    return arrivals[0][0] - started, time.perf_counter() - started, is_wrong


async def _measure(omni: AsyncOmni, folder: Path, rounds: int | None, steps: int) -> list[Result]:
    samples: dict[_Load, list[dict[str, float]]] = {load: [] for load in _LOADS}
    is_wrong = False
    with ExitStack() as stack:
        permits = {}
        for replica in (await omni.status())["stages"][0]["replicas"]:
            descriptor = os.open(folder / f"permits-{replica['pid']}", os.O_WRONLY)
            stack.callback(os.close, descriptor)
            permits[psutil.Process(replica["pid"])] = descriptor
        deadline = time.monotonic() + _SECONDS
        for done in count(1):
            for load in _LOADS:
                reading = _Round(omni, permits, load, steps)
                samples[load].append(await reading.measure())
                is_wrong |= reading.is_wrong
            if done == rounds or (rounds is None and time.monotonic() > deadline):
                break
    lone = [await _lone_request(omni, seed) for seed in range(min(_LONE_REQUESTS, steps))]
    first_tokens, ends, wrong_answers = zip(*lone, strict=True)

    measurements = {}
    for load, figures in samples.items():
        title = f"{_WORKERS * _STREAMS_PER_WORKER} streams from {_WORKERS} workers: {load.title}"
        measurements[title] = {
            name: (statistics.median(figure[name] for figure in figures), unit)
            for name, unit in _UNITS.items()
        }
    measurements["A lone request for one token"] = {
        "to its token": (statistics.median(first_tokens) * 1e3, "ms"),
        "to its end": (statistics.median(ends) * 1e3, "ms"),
    }
    error = float(is_wrong or any(wrong_answers))
    return [
        {"title": title, "measurements": figures, "ratios": {}, "error": error}
        for title, figures in measurements.items()
    ]


def measure(
    platform: str, rounds: int | None, steps: int = _STEPS, executor: str = "mp"
) -> list[Result]:
    """Returns a result for each kind of load, and one for a lone request."""

    async def start_and_measure(folder: Path) -> list[Result]:
        async with AsyncOmni(
            deploy=deploy_file(folder, LightText),
            platform=platform,
            distributed_executor_backend=executor,
            ray_address="local" if executor == "ray" else None,
            num_replicas=_WORKERS,
            engine_extras={"folder": str(folder)},
        ) as omni:
            return await _measure(omni, folder, rounds, steps)

    with tempfile.TemporaryDirectory() as folder:
        sys.path.append(folder)
        try:
            return asyncio.run(start_and_measure(Path(folder)))
        finally:
            sys.path.remove(folder)


def _measure_on_ray(run: SuiteRun) -> list[Result]:
    """Does as `measure` does, on a private Ray that stays on loopback."""
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install `omni-core[ray]`.")
    results = measure(run.platform, run.rounds, executor="ray")
    for result in results:
        result["measurements"].pop(_MESSAGES, None)  # Ray's are not `write` calls.
    return results


SUITE = scaling_suite(lambda run: measure(run.platform, run.rounds))
ON_RAY = scaling_suite(_measure_on_ray)
