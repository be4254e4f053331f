"""Times a short request that arrives while a long one is being denoised."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from threading import Event

import numpy as np

from omni_core.api import Progress
from omni_core.bench.pipeline_cases import PICTURE_MODEL
from omni_core.bench.race import race
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import Columns, format_table
from omni_core.bench.worker import Run
from omni_core.runtime.omni import Omni

_SHORT_STEPS = 4
_LONG_STEPS = 50
_STEPS_BEFORE_ARRIVAL = 5
_SHARES_OF_A_STEP = (0.1, 0.5, 0.9)
"""How far into the long request's step the short one arrives, in one round after another."""


def _short_request(omni: Omni) -> Result:
    started = time.perf_counter()
    (result,) = omni.generate(seed=1, num_inference_steps=_SHORT_STEPS)
    return {"seconds": time.perf_counter() - started, "output": np.array(result.images[0])}


def _alone(platform: str) -> Run:
    return partial(_short_request, Omni(PICTURE_MODEL, platform=platform))


def _during_a_long_one(platform: str, **settings: object) -> Run:
    omni = Omni(PICTURE_MODEL, platform=platform, **settings)
    threads = ThreadPoolExecutor(1)
    shares = cycle(_SHARES_OF_A_STEP)

    def long_request(is_under_way: Event) -> None:
        for chunk in omni.stream(seed=0, num_inference_steps=_LONG_STEPS):
            if isinstance(chunk, Progress) and chunk.step == _STEPS_BEFORE_ARRIVAL:
                is_under_way.set()

    def run() -> Result:
        is_under_way = Event()
        started = time.perf_counter()
        long = threads.submit(long_request, is_under_way)
        long.add_done_callback(lambda _: is_under_way.set())
        is_under_way.wait()
        time.sleep(next(shares) * (time.perf_counter() - started) / _STEPS_BEFORE_ARRIVAL)
        result = _short_request(omni)
        long.result()
        return result

    return run


def _run(run: SuiteRun) -> Iterator[Result]:
    contenders = {
        "alone": partial(_alone, run.platform),
        "omni": partial(_during_a_long_one, run.platform),
        "omni, max_num_seqs 1": partial(_during_a_long_one, run.platform, max_num_seqs=1),
    }
    title = f"a request of {_SHORT_STEPS} steps, during one of {_LONG_STEPS}"
    yield {"title": title, "contenders": race(contenders, run.threads, run.rounds or 6)}


def _table(result: Result) -> str:
    rows = result["contenders"]
    alone = rows["alone"]["median_s"]
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.0f} ms",
        "times its lone time": lambda row: f"{row['median_s'] / alone:.2f}",
        "at most": lambda row: f"{max(row['times_s']) / alone:.2f}",
        "image": lambda row: "differs" if row["error"] else "the same",
    }
    return format_table(result["title"], rows, columns)


SUITE = Suite(run=_run, table=_table)
