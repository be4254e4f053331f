"""Defines the suite in which omni and sentence-transformers embed the same texts in turn."""

import json
import random
import tempfile
import time
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from omni_core.bench.http_client import ServerProcess, http_request
from omni_core.bench.race import Contenders, time_in_turn
from omni_core.bench.suite import (
    MAX_ERROR,
    Result,
    Suite,
    SuiteRun,
    relative_error,
    summarize_times,
)
from omni_core.bench.tables import Columns, format_table
from omni_core.bench.worker import Run
from omni_core.plugin import Host, OmniError

_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
_PEER = "sentence-transformers"
_QUERY = "How long does it take to walk from the harbor to the lighthouse?"
_QUERY_CALLS = 50
"""One query takes too little time to measure alone, so a round is the mean of so many."""
_PASSAGES = 300
_FEWEST_WORDS, _MOST_WORDS = 4, 160
_ROUNDS = 7
_SETTLE_SECONDS = 0.2


def mixed_texts(count: int) -> list[str]:
    """Returns stretches of prose, whose lengths are spread evenly on a logarithmic scale."""
    words = resources.files("omni_core.bench.speech").joinpath("prose.txt").read_text().split()
    draws = random.Random(0)
    texts = []
    for length in np.geomspace(_FEWEST_WORDS, _MOST_WORDS, count).astype(int):
        start = draws.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    draws.shuffle(texts)
    return texts


def _run(run: SuiteRun) -> Iterator[Result]:
    version = Host().version(_PEER)
    if not version:
        raise OmniError(f"This suite needs {_PEER}. Install it, and run the suite again.")
    cases = {
        "one query": ([_QUERY], _QUERY_CALLS),
        f"{_PASSAGES} texts of mixed lengths": (mixed_texts(_PASSAGES), 1),
    }
    for model in _MODELS:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = ServerProcess(folder, model, "--platform", run.platform, "--dtype", "float32")
            stack.enter_context(closing(server))
            for title, (texts, calls) in cases.items():
                contenders: Contenders = {
                    _PEER: partial(_peer, model, texts, calls),
                    "omni": partial(_omni, model, run.platform, texts, calls),
                    "omni serve": partial(_client, server.address, texts, calls),
                }
                rows = _measure(contenders, run)
                yield {"title": f"{model}, {title}", "contenders": rows, "peer_version": version}


def _measure(contenders: Contenders, run: SuiteRun) -> dict[str, Result]:
    runs = time_in_turn(contenders, run.threads, run.rounds or _ROUNDS, _SETTLE_SECONDS)
    expected = runs[_PEER][0]["output"]
    rows = {}
    for name, own_runs in runs.items():
        rows[name] = summarize_times([each["seconds"] for each in own_runs])
        rows[name]["error"] = max(relative_error(each["output"], expected) for each in own_runs)
    return rows


def _peer(model: str, texts: Sequence[str], calls: int) -> Run:
    from sentence_transformers import SentenceTransformer

    return _timed(partial(SentenceTransformer(model, device="cpu").encode, texts), calls)


def _omni(model: str, platform: str, texts: Sequence[str], calls: int) -> Run:
    from omni_core.runtime.omni import Omni

    omni = Omni(model, platform=platform, dtype="float32")
    return _timed(lambda: omni.generate(texts=texts)[0].embeddings, calls)


def _client(address: str, texts: Sequence[str], calls: int) -> Run:
    def embed() -> Any:
        body = {"input": texts, "encoding_format": "base64"}
        with http_request(address, "/v1/embeddings", body) as response:
            entries = json.load(response)["data"]
        return np.stack([np.frombuffer(b64decode(each["embedding"]), "<f4") for each in entries])

    return _timed(embed, calls)


def _timed(embed: Callable[[], Any], calls: int) -> Run:
    def run() -> Result:
        started = time.perf_counter()
        for _ in range(calls):
            vectors = embed()
        return {"seconds": (time.perf_counter() - started) / calls, "output": vectors}

    return run


def _table(result: Result) -> str:
    rows = result["contenders"]
    peer_seconds = rows[_PEER]["median_s"]
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.1f} ms",
        "spread": lambda row: f"{row['spread']:.0%}",
        "speed": lambda row: f"{peer_seconds / row['median_s']:.2f}x",
        "error": lambda row: f"{row['error']:.1e}",
    }
    return format_table(result["title"], rows, columns)


def _fault(key: str, result: Result) -> str | None:
    for name, row in result["contenders"].items():
        if not row["error"] < MAX_ERROR:
            return f"The error of {name} on {key} is over {MAX_ERROR}, so its time is void."
    return None


SUITE = Suite(run=_run, table=_table, fault=_fault)
