"""Defines the server's suites: real models served and in process, a crowd, and a soak."""

import base64
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from omni_core.api import Text
from omni_core.bench import load
from omni_core.bench.http_client import ServerProcess, chat_body, chat_pieces, http_request
from omni_core.bench.pipeline_cases import (
    EXACT_LENGTH,
    PICTURE_MODEL,
    PICTURE_OPTIONS,
    PROMPTS,
    TEXT_MODEL,
    TOKENS,
)
from omni_core.bench.race import race, race_table
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import format_lines
from omni_core.bench.worker import Run
from omni_core.runtime.omni import Omni

_SERVED_ROUNDS = 15
_CROWD_ROUNDS = 10
_CROWD_CLIENTS = 200
_SOAK_REQUESTS = 2000
_SOAK_KILL_EVERY = 200


class _Requests(NamedTuple):
    """A model, and the functions that send its nth request to an `Omni` and to a server."""

    model: str
    in_process: Callable[[Omni, int], Any]
    served: Callable[[str, int], Any]


def _chat_in_process(omni: Omni, number: int) -> str:
    chunks = omni.stream(PROMPTS[number], **EXACT_LENGTH)
    return "".join(chunk.text for chunk in chunks if isinstance(chunk, Text))


def _chat_served(address: str, number: int) -> str:
    body = chat_body(PROMPTS[number], **EXACT_LENGTH)
    with http_request(address, "/v1/chat/completions", body) as response:
        return "".join(chat_pieces(response))


def _picture_in_process(omni: Omni, number: int) -> Any:
    return np.array(omni.generate(seed=number, **PICTURE_OPTIONS)[0].images[0])


def _picture_served(address: str, number: int) -> Any:
    body = {"prompt": "", "seed": number, **PICTURE_OPTIONS}
    with http_request(address, "/v1/images/generations", body) as response:
        data = base64.b64decode(json.load(response)["data"][0]["b64_json"])
    return np.array(Image.open(io.BytesIO(data)))


_CHAT = _Requests(TEXT_MODEL, _chat_in_process, _chat_served)
_PICTURE = _Requests(PICTURE_MODEL, _picture_in_process, _picture_served)
_SERVED_CASES = {
    f"SmolLM2, {TOKENS} tokens streamed, one request": (_CHAT, 1),
    f"SmolLM2, {TOKENS} tokens streamed, eight at once": (_CHAT, 8),
    "ddpm-cifar10-32, 10 steps, eight at once": (_PICTURE, 8),
}


def _all_at_once(request: Callable[[int], Any], count: int) -> Run:
    threads = ThreadPoolExecutor(count)

    def run() -> Result:
        answers = list(threads.map(request, range(count)))
        return {"output": answers if isinstance(answers[0], str) else np.array(answers)}

    return run


def _load_in_process(requests: _Requests, platform: str, count: int) -> Run:
    omni = Omni(requests.model, platform=platform)
    return _all_at_once(partial(requests.in_process, omni), count)


def _served(run: SuiteRun) -> Iterator[Result]:
    for title, (requests, count) in _SERVED_CASES.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(
                ServerProcess(Path(folder), requests.model, "--platform", run.platform)
            ) as server,
        ):
            contenders = {
                "in process": partial(_load_in_process, requests, run.platform, count),
                "omni": partial(_all_at_once, partial(requests.served, server.address), count),
            }
            rows = race(contenders, run.threads, run.rounds or _SERVED_ROUNDS)
        yield {"title": f"{title}, served", "contenders": rows}


def _crowd(run: SuiteRun) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        result = load.crowd(Path(folder), run.platform, _CROWD_CLIENTS, run.rounds or _CROWD_ROUNDS)
    yield {"title": f"{_CROWD_CLIENTS} clients at once, on a light stage", **result}


def _soak(run: SuiteRun) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        result = load.soak(Path(folder), run.platform, _SOAK_REQUESTS, _SOAK_KILL_EVERY)
    title = (
        f"{_SOAK_REQUESTS:,} requests, a tenth dropped midway, "
        f"a worker killed every {_SOAK_KILL_EVERY}"
    )
    yield {"title": title, **result}


def _load_table(result: Result) -> str:
    counts = dict.fromkeys(load.FAULTS, 0) | result["outcomes"]
    lines = [", ".join(f"{outcome}: {count}" for outcome, count in counts.items())]
    if "health" in result:
        health = result["health"]
        lines.append(
            f"/health, {health['probes']} times: median {health['median_s'] * 1e3:.1f} ms, "
            f"worst {health['worst_s'] * 1e3:.1f} ms"
        )
    for name, before in result.get("before", {}).items():
        lines.append(f"{name:22}{before:>15,} before{result['after'][name]:>15,} after")
    return format_lines(result["title"], lines)


def _failed_requests(key: str, result: Result) -> str | None:
    faults = sorted(result["outcomes"].keys() & load.FAULTS)
    return f"In {key}, some requests were: {', '.join(faults)}." if faults else None


SERVED = Suite(run=_served, table=race_table)
CROWD = Suite(run=_crowd, table=_load_table, fault=_failed_requests)
SOAK = Suite(run=_soak, table=_load_table, fault=_failed_requests)
