"""The pipeline suites: stages on real models, beside the same models called one after another."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.bench import hand_off, llama_peer
from omni_core.bench import pipeline_cases as cases
from omni_core.bench.worker import Worker
from omni_core.plugin import Host

Result = dict[str, Any]
Contenders = Mapping[str, Callable[[], Any]]
Race = tuple[str, Contenders, int]
"""A title, contenders of which the first is the reference, and the usual number of rounds."""

_SETTLE_SECONDS = 0.2  # Thread pools spin for a while after their work, and would slow the next.


class _Session:
    def __init__(self, load: Callable[[], Any], threads: int) -> None:
        self._load, self._threads = load, threads

    def start(self) -> None:
        torch.set_num_threads(self._threads)
        torch.set_grad_enabled(False)
        self._run = self._load()

    def time(self) -> Result:
        started = time.perf_counter()
        found: Result = self._run()
        return {"seconds": time.perf_counter() - started} | found


def _text(folder: Path, platform: str) -> Iterator[Race]:
    for count, title in ((1, "one request"), (8, "eight at once")):
        contenders = {
            "transformers": partial(cases.transformers_text, count),
            "omni": partial(cases.omni_text, count, platform),
        }
        if count == 1 and all(map(Host().version, llama_peer.DISTRIBUTIONS)):
            contenders["llama.cpp f16"] = partial(llama_peer.load, folder)
        elif count == 1:
            title += " (no llama.cpp: run `uv sync --group llama`)"
        yield f"SmolLM2, {cases.TOKENS} tokens, {title}", contenders, 9 if count == 1 else 5


def _voice(folder: Path, platform: str) -> Iterator[Race]:
    cases.save_question(folder)
    contenders = {
        "sequential script": partial(cases.sequential_voice, folder),
        "omni": partial(cases.omni_voice, folder, platform),
    }
    yield f"voice-chat, an answer of {cases.TOKENS} tokens", contenders, 5


def _batching(folder: Path, platform: str) -> Iterator[Race]:
    contenders: Contenders = {
        "diffusers, one by one": cases.diffusers_pictures,
        "omni, one batch": partial(cases.omni_pictures, False, platform),
        "omni": partial(cases.omni_pictures, True, platform),
    }
    yield "eight concurrent requests for one picture", contenders, 5


def _hand_off(folder: Path, platform: str) -> Iterator[Race]:
    contenders: Contenders = {
        "memory copy": hand_off.memory_copy,
        "omni": partial(hand_off.between_workers, folder, platform),
    }
    yield f"{hand_off.BYTES >> 20} MiB from one worker process to another", contenders, 21


SUITES = {"text": _text, "voice": _voice, "batching": _batching, "hand-off": _hand_off}


def run_suite(name: str, platform: str, threads: int, rounds: int | None) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for title, contenders, usual in SUITES[name](Path(folder), platform):
            yield {"title": title, "contenders": race(contenders, threads, rounds or usual)}


def race(contenders: Contenders, threads: int, rounds: int) -> dict[str, Result]:
    found: dict[str, list[Result]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        workers, order = {}, list(contenders)
        for name, load in contenders.items():
            workers[name] = stack.enter_context(closing(Worker(_Session(load, threads))))
            workers[name].ask("start")
            workers[name].ask("time")
        for _ in range(rounds):
            order.append(order.pop(0))
            for name in order:
                time.sleep(_SETTLE_SECONDS)
                found[name].append(workers[name].ask("time"))
    expected = next(iter(found.values()))[0]["output"]
    return {name: _summary(runs, expected) for name, runs in found.items()}


def _summary(runs: list[Result], expected: Any) -> Result:
    times = [run["seconds"] for run in runs]
    row = {"median_s": statistics.median(times), "times_s": times}
    if "first_audio_s" in runs[0]:
        row["first_audio_s"] = statistics.median(run["first_audio_s"] for run in runs)
        row["least_sound_ahead_s"] = float(min(run["least_sound_ahead_s"] for run in runs))
    return row | {"error": float(not all(_same(run["output"], expected) for run in runs))}


def _same(output: Any, expected: Any) -> bool:
    if isinstance(output, np.ndarray):  # Pictures, which may be rounded differently.
        return bool(abs(output.astype(int) - expected).max() <= 1)
    return bool(output == expected)


def table(result: Result) -> str:
    rows = result["contenders"]
    ours, reference = rows["omni"], next(iter(rows.values()))
    lines = [f"\n{result['title']}", f"  {'':24}{'median':>11}{'omni is':>9}  output"]
    for name, row in rows.items():
        lines.append(
            f"  {name:24}{row['median_s'] * 1e3:8.1f} ms{row['median_s'] / ours['median_s']:8.2f}x"
            f"  {'differs' if row['error'] else 'the same'}"
        )
    if first := ours.get("first_audio_s"):
        lines.append(
            f"  omni's first audio: {first:.2f} s, {first / reference['median_s']:.0%} of the "
            f"script's time. Playback's least lead: {ours['least_sound_ahead_s']:.2f} s"
        )
    return "\n".join(lines)
