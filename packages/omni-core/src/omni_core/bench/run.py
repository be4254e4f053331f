"""Runs one case: sets every contender up, then times them in turn, round after round."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from omni_core.bench.contenders import EXPORTED, PEERS, Job
from omni_core.bench.worker import Session, Worker
from omni_core.plugin import Host, OmniError

MAX_ERROR = 1e-4
_SETTLE_SECONDS = 0.05  # Thread pools spin for a while after their work, and would slow the next.


def run_case(
    case: str,
    peers: Sequence[str],
    rounds: int,
    platform: str,
    threads: int,
    say: Callable[[str], None],
) -> dict[str, Any]:
    rows: dict[str, dict[str, Any]] = {name: {} for name in ("eager", "omni", *peers)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        job = Job(case, "eager", platform, threads, Path(folder))
        workers, outputs = {}, {}
        for name, row in rows.items():
            say(f"setting up {name}")
            try:
                _prepare(name, job)
                session = Session(replace(job, contender=name))
                worker = stack.enter_context(closing(Worker(session)))
                row["setup_s"], row["first_call_s"], outputs[name] = worker.ask("start")
                workers[name] = worker
            except OmniError as error:
                if name not in peers:
                    raise OmniError(f"Could not run {case} with {name}: {error}") from error
                row["skipped"] = str(error)

        times: dict[str, list[float]] = {name: [] for name in workers}
        say(f"timing {rounds} rounds")
        order = list(workers)
        for _ in range(rounds):
            order.append(order.pop(0))
            for name in order:
                time.sleep(_SETTLE_SECONDS)
                times[name].append(workers[name].ask("time"))
        expected = outputs["eager"].astype(np.float64)
        for name, worker in workers.items():
            low, median, high = np.percentile(times[name], [25, 50, 75])
            error_norm = np.linalg.norm(outputs[name] - expected) / np.linalg.norm(expected)
            rows[name].update(
                worker.ask("finish"),
                median_s=float(median),
                spread=float((high - low) / median),
                times_s=times[name],
                error=float(error_norm),
            )
    medians = {name: statistics.median(times[name]) for name in workers}
    rivals = [name for name in workers if name != "omni" and rows[name]["error"] < MAX_ERROR]
    fastest = min(rivals, key=medians.__getitem__, default="eager")
    return {
        "contenders": rows,
        "against_eager": medians["eager"] / medians["omni"],
        "fastest_peer": fastest,
        "against_fastest_peer": medians[fastest] / medians["omni"],
    }


def _prepare(name: str, job: Job) -> None:
    if name not in EXPORTED:
        return
    if missing := [d for d in (PEERS[name], "onnx", "onnxscript") if not Host().version(d)]:
        raise OmniError(f"needs {', '.join(missing)}: run `uv sync --group bench`")
    if not (job.folder / "model.onnx").exists():
        with closing(Worker(Session(job))) as exporter:
            exporter.ask("export")
