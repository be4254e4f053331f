"""Times one call of a model on omni, in eager torch, and on the peers that `--peers` chooses."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from omni_core.bench.model_session import EXPORTED, ONNX_FILE, PEERS, ModelSession
from omni_core.bench.suite import (
    MAX_ERROR,
    Result,
    Suite,
    SuiteRun,
    relative_error,
    summarize_times,
)
from omni_core.bench.tables import Columns, format_table, mebibytes, speed_column
from omni_core.bench.worker import Worker, time_workers
from omni_core.plugin import Host, OmniError

_SETTLE_SECONDS = 0.05


def model_suite(title: str, build: str, rounds: int) -> Suite:
    """Returns the suite for one model call.

    `build` is a reference, "module:name", to a function that returns a `ModelCall`. Each
    contender's process imports that module, and so its imports count in the peak memory.
    """
    return Suite(
        run=partial(_run, title, build, rounds), table=_table, takes_peers=True, has_one_result=True
    )


def _run(title: str, build: str, default_rounds: int, run: SuiteRun) -> Iterator[Result]:
    rounds = run.rounds or default_rounds
    rows: dict[str, Result] = {name: {} for name in ("eager", "omni", *run.peers)}
    workers = {}
    outputs = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, row in rows.items():
            print(f"[{run.name}] setting up {name}", file=sys.stderr)
            session = ModelSession(build, name, run.platform, run.threads, Path(folder))
            try:
                if name in EXPORTED:
                    _export_once(session)
                worker = stack.enter_context(closing(Worker(session)))
                row["setup_s"], row["first_call_s"], outputs[name] = worker.ask("start")
                workers[name] = worker
            except OmniError as error:
                if name not in run.peers:
                    raise OmniError(f"Could not run {run.name} with {name}: {error}") from error
                row["skipped"] = str(error)

        print(f"[{run.name}] timing {rounds} rounds", file=sys.stderr)
        times = time_workers(workers, rounds, _SETTLE_SECONDS)
        for name, worker in workers.items():
            rows[name] |= worker.ask("finish") | summarize_times(times[name])
            rows[name]["error"] = relative_error(outputs[name], outputs["eager"])

    medians = {name: rows[name]["median_s"] for name in workers}
    accurate_peers = [
        name for name in workers if name != "omni" and rows[name]["error"] < MAX_ERROR
    ]
    fastest = min(accurate_peers, key=lambda name: medians[name], default="eager")
    yield {
        "title": title,
        "rounds": rounds,
        "contenders": rows,
        "against_eager": medians["eager"] / medians["omni"],
        "fastest_peer": fastest,
        "against_fastest_peer": medians[fastest] / medians["omni"],
    }


def _export_once(session: ModelSession) -> None:
    needed = (PEERS[session.contender], "onnx", "onnxscript")
    missing = [distribution for distribution in needed if not Host().version(distribution)]
    if missing:
        raise OmniError(f"needs {', '.join(missing)}: run `uv sync --group bench`")
    if not (session.folder / ONNX_FILE).exists():
        with closing(Worker(session)) as exporter:
            exporter.ask("export")


def _table(result: Result) -> str:
    columns: Columns = {
        "median": lambda row: f"{row['median_s'] * 1e3:.1f} ms",
        "spread": lambda row: f"{row['spread']:.0%}",
        **speed_column(result),
        "peak": lambda row: mebibytes(row["peak_memory_bytes"]),
        "error": lambda row: f"{row['error']:.1e}",
        "set-up": lambda row: f"{row['setup_s']:.2f} s",
        "1st call": lambda row: f"{row['first_call_s']:.2f} s",
    }
    omni = result["contenders"]["omni"]
    note = (
        f"omni ran {', '.join(omni['kernels'])}; "
        f"packed weights and scratch take {mebibytes(omni['kernel_memory_bytes'])}"
    )
    return format_table(result["title"], result["contenders"], columns, [note])


_CALLS = "omni_core.bench.model_calls"
UNET_8 = model_suite("ddpm-cifar10-32 UNet step, batch 8", f"{_CALLS}:unet_8", rounds=15)
UNET_1 = model_suite("ddpm-cifar10-32 UNet step, batch 1", f"{_CALLS}:unet_1", rounds=41)
ATTENTION = model_suite("span attention, 4,096 tokens", f"{_CALLS}:span_attention", rounds=11)
