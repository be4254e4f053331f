"""Times two replicas of a diffusion model beside one. Each has one core and one thread."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from omni_core.bench.pipeline_cases import PICTURE_MODEL
from omni_core.bench.scaling import scaling_suite, worst_error
from omni_core.bench.suite import Result
from omni_core.runtime.omni import Omni

_REQUESTS = 8
_STEPS = 5
_ROUNDS = 15


def compare(model: str, platform: str, rounds: int) -> Result:
    """Returns the throughput of one replica and of two, which are timed in alternating order."""
    seconds: dict[int, list[float]] = {1: [], 2: []}
    with ExitStack() as stack:
        clients = stack.enter_context(ThreadPoolExecutor(_REQUESTS))
        deployments = {
            count: stack.enter_context(_start(model, platform, count)) for count in seconds
        }

        def ask_all(count: int) -> Any:
            pictures = clients.map(partial(_ask, deployments[count]), range(_REQUESTS))
            return np.array(list(pictures))

        expected = ask_all(1)
        outputs = [ask_all(2)]
        for turn in range(rounds):
            for count in (2, 1) if turn % 2 else (1, 2):
                started = time.perf_counter()
                pictures = ask_all(count)
                seconds[count].append(time.perf_counter() - started)
                outputs.append(pictures)
    gains = [one / two for one, two in zip(seconds[1], seconds[2], strict=True)]
    return {
        "title": f"{model}: {_REQUESTS} requests at once, of {_STEPS} steps, one core a replica",
        "measurements": {
            name: (_REQUESTS / statistics.median(seconds[count]), "requests/s")
            for count, name in ((1, "one replica"), (2, "two replicas"))
        },
        "ratios": {"two replicas' throughput over one's": statistics.median(gains)},
        "error": worst_error(outputs, expected),
    }


def _start(model: str, platform: str, count: int) -> Omni:
    return Omni(
        model,
        platform=platform,
        distributed_executor_backend="mp",
        num_replicas=count,
        devices=",".join(map(str, range(count))),
        max_num_seqs=1,  # A lone replica would otherwise make larger batches.
    )


def _ask(omni: Omni, seed: int) -> Any:
    return np.array(omni.generate(seed=seed, num_inference_steps=_STEPS)[0].images)


SUITE = scaling_suite(lambda run: [compare(PICTURE_MODEL, run.platform, run.rounds or _ROUNDS)])
