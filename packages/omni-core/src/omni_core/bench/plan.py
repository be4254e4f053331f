"""Compares the peak memory that the planner expects with the peak that a request really takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import Request
from omni_core.bench.family_suite import first_stage
from omni_core.bench.memory import MemorySession, folder_on_disk, in_worker
from omni_core.bench.pipeline_cases import PICTURE_MODEL
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import Columns, format_table, mebibytes
from omni_core.bench.worker import Run, Worker
from omni_core.runtime.omni import CommandOmni

_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class PlanWorkload:
    """A PlanWorkload is a diffusers pipeline, and the settings under which its plan is checked."""

    save: Callable[[Path], None] | None = None
    """Writes its checkpoints, each into a subfolder of the given folder. It must be picklable."""
    pipeline_class: str
    """The name of its class in diffusers, which is imported before memory is counted."""
    options: Mapping[str, Any]
    """The request, which may include `prompt` and `n`."""
    deployments: Sequence[tuple[str, Mapping[str, Any]]]
    """Each is one of those subfolders (or, without `save`, a model on the hub) and its settings."""


_TRAINED_PIPELINE = PlanWorkload(
    pipeline_class="DDPMPipeline", options={"n": 16}, deployments=[(PICTURE_MODEL, {})]
)


def one_word_tokenizer() -> Any:
    """Returns the smallest tokenizer that a pipeline accepts. The prompt does not affect memory."""
    import transformers

    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def _load(model: str, settings: dict[str, Any], request: Mapping[str, Any]) -> Run:
    """Opens a model as `omni generate` does. The output of a run is its plan."""
    options: dict[str, Any] = dict(request, num_inference_steps=_STEPS)
    n = options.pop("n", 1)
    prompt = options.pop("prompt", None)
    omni = CommandOmni(model, settings, Request(seed=0, n=n, options=options))

    def generate() -> Result:
        omni.generate(prompt, n=n, seed=0, **options)
        plan = first_stage(omni).plan
        row = {"expected_bytes": plan.peak_bytes, "offload": plan.offload.mode, "tile": plan.tile}
        return {"output": row}

    return generate


def _measure(workload: PlanWorkload, folder: Path, run: SuiteRun) -> dict[str, Result]:
    if workload.save:
        in_worker(partial(workload.save, folder), run.threads)
    rows = {}
    for name, settings in workload.deployments:
        model = str(folder / name) if workload.save else name
        load = partial(_load, model, {"platform": run.platform, **settings}, workload.options)
        title = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
        with closing(Worker(MemorySession(load, run.threads, [workload.pipeline_class]))) as worker:
            worker.ask("start")
            rows[title] = worker.ask("time")["output"] | {"measured_bytes": worker.ask("finish")}
    return rows


def _run(run: SuiteRun) -> Iterator[Result]:
    rows: dict[str, Result] = {}
    for workload in (_TRAINED_PIPELINE, *run.workloads):
        with folder_on_disk() as folder:
            rows |= _measure(workload, folder, run)
    yield {"title": "the plan's expected peak", "plans": rows}


def _table(result: Result) -> str:
    columns: Columns = {
        "offload": lambda row: row["offload"],
        "tile": lambda row: str(row["tile"] or ""),
        "expected": lambda row: mebibytes(row["expected_bytes"]),
        "measured": lambda row: mebibytes(row["measured_bytes"]),
        "off by": lambda row: f"{row['expected_bytes'] / row['measured_bytes'] - 1:+.0%}",
    }
    return format_table(result["title"], result["plans"], columns)


SUITE = Suite(run=_run, table=_table)
