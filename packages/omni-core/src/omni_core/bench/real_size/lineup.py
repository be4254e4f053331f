"""Times several setups of the same models in turn, and reports them side by side."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.bench.real_size import openvino_peer
from omni_core.bench.real_size.session import ConversionSession, SeededModel, Setup, SetupSession
from omni_core.bench.suite import (
    MAX_ERROR,
    Result,
    SuiteRun,
    interleave,
    relative_error,
    summarize_times,
)
from omni_core.bench.tables import Columns, format_table, mebibytes
from omni_core.bench.worker import Worker
from omni_core.plugin import Host, OmniError

Program = Callable[[SeededModel, int], AbstractContextManager[Callable[[], float]]]
"""Starts a peer that is a program, given the model and the threads. Each call times one run."""

REFERENCE = "eager"

_SETTLE_SECONDS = 0.2
_STARTS_AT_ONCE = 2
_MAX_ROUNDED_ERROR = 0.05
_AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
}


def compare(
    setups: Mapping[str, Setup],
    models: Sequence[SeededModel],
    run: SuiteRun,
    rounds: int,
    programs: Mapping[str, Program] | None = None,
) -> Iterator[Result]:
    """Yields a result for each model. The setup named "eager" gives the expected output.

    Where OMNI_CPU_ISA holds omni to AVX2, the peers' libraries are held to it too.
    """
    environment = _AVX2_ONLY if os.environ.get("OMNI_CPU_ISA") == "avx2" else {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def worker_for(setup: Setup) -> Worker:
            session = SetupSession(
                setup, models, run.platform, run.threads, Path(folder), environment
            )
            return stack.enter_context(closing(Worker(session)))

        workers = {REFERENCE: worker_for(setups[REFERENCE])}
        has_bfloat16 = workers[REFERENCE].ask("has_bfloat16")
        skipped = {}
        for name, setup in setups.items():
            if reason := _cannot_run(setup, has_bfloat16):
                skipped[name] = {"skipped": reason}
            elif name != REFERENCE:
                workers[name] = worker_for(setup)

        for model in models:
            print(f"[{run.name}] setting up {model.title}", file=sys.stderr)
            for worker in workers.values():
                worker.ask("advance")
            rows = _convert(model, {name: setups[name] for name in workers}, run, Path(folder))
            ready = {name: worker for name, worker in workers.items() if name not in rows}
            with ExitStack() as running:
                timers: dict[str, Callable[[], float]] = {}
                # These go first, since saving their checkpoints takes memory for a while.
                for name, program in (programs or {}).items():
                    try:
                        timers[name] = running.enter_context(program(model, run.threads))
                    except OmniError as error:
                        rows[name] = {"skipped": str(error)}
                outputs, failed = _start(ready, setups)
                timers |= {name: partial(workers[name].ask, "time") for name in outputs}
                print(f"[{run.name}] timing {run.rounds or rounds} rounds", file=sys.stderr)
                times = interleave(timers, run.rounds or rounds, _SETTLE_SECONDS)
            rows |= skipped | failed | {name: summarize_times(times[name]) for name in times}
            for name, output in outputs.items():
                rows[name] |= workers[name].ask("finish")
                rows[name]["error"] = relative_error(output, outputs[REFERENCE])
                rows[name] |= {"engine": setups[name].engine, "precision": setups[name].precision}
            title = model.title + (", held to AVX2" if environment else "")
            contenders = {name: rows[name] for name in (*setups, *(programs or {}))}
            yield {"title": title, "contenders": contenders}


def _cannot_run(setup: Setup, has_bfloat16: bool) -> str | None:
    if setup.precision.endswith("bfloat16") and not has_bfloat16:
        return "these instructions include no bfloat16 product"
    needed = openvino_peer.distributions(setup.precision) if setup.engine == "openvino" else ()
    missing = [distribution for distribution in needed if not Host().version(distribution)]
    return f"needs {', '.join(missing)}: run `uv sync --group bench`" if missing else None


def _convert(
    model: SeededModel, setups: Mapping[str, Setup], run: SuiteRun, folder: Path
) -> dict[str, Result]:
    """Prepares the model for OpenVINO's contenders. If that fails, it returns their rows."""
    precisions = {
        name: setup.precision for name, setup in setups.items() if setup.engine == "openvino"
    }
    if not precisions:
        return {}
    session = ConversionSession(model, list(precisions.values()), run.threads, folder)
    try:
        with closing(Worker(session)) as converter:
            converter.ask("convert")
    except OmniError as error:
        return {name: {"skipped": str(error)} for name in precisions}
    return {}


def _start(
    workers: Mapping[str, Worker], setups: Mapping[str, Setup]
) -> tuple[dict[str, Any], dict[str, Result]]:
    """Loads the model in each worker. Returns their outputs, and the rows of peers that failed."""
    with ThreadPoolExecutor(_STARTS_AT_ONCE) as threads:
        answers = {name: threads.submit(worker.ask, "start") for name, worker in workers.items()}
    outputs: dict[str, Any] = {}
    failed: dict[str, Result] = {}
    for name, answer in answers.items():
        try:
            outputs[name] = answer.result()
        except OmniError as error:
            if name == REFERENCE or setups[name].engine == "omni":
                raise OmniError(f"Could not run {name}: {error}") from error
            failed[name] = {"skipped": str(error)}
    return outputs, failed


def wrong_output(key: str, result: Result) -> str | None:
    """Returns why a result is void, if any of omni's outputs was too far from the reference's."""
    for name, row in result["contenders"].items():
        if row.get("engine") == "omni":
            limit = MAX_ERROR if row["precision"] == "float32" else _MAX_ROUNDED_ERROR
            if not row["error"] < limit:
                return f"The error of {name} on {key} is over {limit}, so its time is void."
    return None


def lineup_table(result: Result) -> str:
    """Formats a result of `compare`."""
    rows = result["contenders"]
    eager_seconds = rows[REFERENCE]["median_s"]
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.0f} ms",
        "spread": lambda row: f"{row['spread']:.0%}",
        "against eager": lambda row: f"{eager_seconds / row['median_s']:.2f}x",
        "error": lambda row: f"{row['error']:.1e}" if "error" in row else "unknown",
        "weights": lambda row: mebibytes(row["weight_bytes"]) if "weight_bytes" in row else "",
    }
    notes = [
        f"{name} ran {', '.join(row['kernels'])}; "
        f"packed weights and scratch take {mebibytes(row['kernel_memory_bytes'])}"
        for name, row in rows.items()
        if "kernels" in row
    ]
    return format_table(result["title"], rows, columns, notes)
