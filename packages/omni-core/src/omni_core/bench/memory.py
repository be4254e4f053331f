"""The memory suites: offload and tiling beside diffusers' own, and the plan beside the truth."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from omni_core.bench import memory_cases as cases
from omni_core.bench.worker import Worker, peak_memory
from omni_core.weights.memory.pages import scratch_folder

Result = dict[str, Any]

_VIDEO = {"prompt": "a", "width": 256, "height": 256, "num_frames": 9, "guidance_scale": 1.0}
_PICTURE = {"prompt": "a"}
_PLANS: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("google/ddpm-cifar10-32", {}, {"n": 16}),
    ("wan", {"offload": "none"}, _VIDEO),
    ("wan", {"offload": "module"}, _VIDEO),
    ("wan", {"offload": "layer"}, _VIDEO),
    ("wan", {"max_memory": "1GiB"}, _VIDEO),
    ("wan-bfloat16", {"offload": "none"}, _VIDEO),
    ("wan-bfloat16", {"max_memory": "2GiB"}, _VIDEO),
    ("stable-diffusion", {"offload": "none"}, _PICTURE),
    ("stable-diffusion", {"max_memory": "1.5GiB"}, _PICTURE),
]


class _Session:
    """Measures memory from after its imports, or if `loading` is False, from after `load`."""

    def __init__(self, load: Callable[[], Any], threads: int, loading: bool = True) -> None:
        self._load, self._threads, self._loading = load, threads, loading

    def start(self) -> Any:
        import diffusers

        for name in ("AutoencoderKL", "WanPipeline", "StableDiffusionPipeline", "DDPMPipeline"):
            getattr(diffusers, name)
        torch.set_num_threads(self._threads)
        torch.set_grad_enabled(False)
        self._mark()
        self._function = self._load()
        if not self._loading:
            self._mark()
        return None if callable(self._function) else self._function

    def time(self) -> tuple[float, Any]:
        started = time.perf_counter()
        output = self._function()
        return time.perf_counter() - started, output.numpy() if torch.is_tensor(output) else output

    def finish(self) -> int:
        return peak_memory() - self._before

    def _mark(self) -> None:
        self._before = psutil.Process().memory_info().rss
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _elsewhere(work: Callable[[], Any], threads: int) -> Any:
    with closing(Worker(_Session(work, threads))) as worker:
        return worker.ask("start")


def _race(sessions: Mapping[str, _Session], rounds: int, warm: bool) -> dict[str, Result]:
    """The first is the reference for errors."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    outputs, order = {}, list(sessions)
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(s))) for name, s in sessions.items()}
        for worker in workers.values():
            worker.ask("start")
            if warm:
                worker.ask("time")
        for _ in range(rounds):
            order.append(order.pop(0))
            for name in order:
                seconds, outputs[name] = workers[name].ask("time")
                times[name].append(seconds)
        expected = outputs[next(iter(sessions))].astype(np.float64)
        return {
            name: {
                "median_s": statistics.median(times[name]),
                "times_s": times[name],
                "memory_bytes": worker.ask("finish"),
                "error": float(np.linalg.norm(outputs[name] - expected) / np.linalg.norm(expected)),
                "largest_difference": float(np.abs(outputs[name] - expected).max()),
            }
            for name, worker in workers.items()
        }


def _offload(folder: Path, platform: str, threads: int, rounds: int | None) -> Iterator[Result]:
    weights = _elsewhere(partial(cases.save_transformer, folder), threads)
    for tokens in (1024, 256):
        sessions = {
            name: _Session(partial(cases.denoise, folder, name, tokens, platform), threads)
            for name in ("resident", "omni", "diffusers")
        }
        yield {
            "title": f"layer offload, {weights / 1e9:.2f} GB transformer, {tokens} tokens",
            "weight_bytes": weights,
            "max_error": 1e-12,
            "contenders": _race(sessions, rounds or 7, warm=True),
        }


def _tiling(
    size: tuple[int, int], folder: Path, platform: str, threads: int, rounds: int | None
) -> Iterator[Result]:
    width, height = size
    _elsewhere(partial(cases.save_latents, folder, width, height, platform), threads)
    sessions = {
        name: _Session(partial(cases.decode, folder, name, platform), threads, loading=False)
        for name in ("untiled", "omni", "omni, approximate", "diffusers", "diffusers, our kernels")
    }
    rows = _race(sessions, rounds or 3, warm=False)
    for row in rows.values():
        row["levels"] = 127.5 * row["largest_difference"]  # Pixels span -1 to 1.
    yield {
        "title": (
            f"{cases.VAE} decode to {width}x{height}: omni's exact bands in "
            f"{cases.EXACT_ROOM // 2**20} MiB, and the others' tiles of {cases.TILE}"
        ),
        "output_bytes": 12 * width * height,
        "contenders": rows,
    }


def _plan(folder: Path, platform: str, threads: int, rounds: int | None) -> Iterator[Result]:
    _elsewhere(partial(cases.save_pipelines, folder), threads)
    rows = {}
    for name, settings, options in _PLANS:
        model = name if "/" in name else str(folder / name)
        load = partial(cases.generate, model, {"platform": platform, **settings}, options)
        with closing(Worker(_Session(load, threads))) as worker:
            worker.ask("start")
            title = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
            rows[title] = worker.ask("time")[1] | {"measured_bytes": worker.ask("finish")}
    yield {"title": "the plan's expected peak", "plans": rows}


SUITES: dict[str, Callable[[Path, str, int, int | None], Iterator[Result]]] = {
    "offload": _offload,
    "tiling": partial(_tiling, (512, 512)),
    "tiling-large": partial(_tiling, (1024, 640)),
    "plan": _plan,
}


def run_suite(name: str, platform: str, threads: int, rounds: int | None) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        yield from SUITES[name](Path(folder), platform, threads, rounds)


def table(result: Result) -> str:
    lines = [f"\n{result['title']}"]
    if "plans" in result:
        lines.append(
            f"  {'':36}{'offload':>8}{'tile':>6}{'expected':>12}{'measured':>12}{'off by':>8}"
        )
        for name, row in result["plans"].items():
            expected, measured = row["expected_bytes"] / 2**20, row["measured_bytes"] / 2**20
            lines.append(
                f"  {name:36}{row['offload']:>8}{row['tile'] or '':>6}{expected:8.0f} MiB"
                f"{measured:8.0f} MiB{expected / measured - 1:+8.0%}"
            )
        return "\n".join(lines)
    ours = result["contenders"]["omni"]["median_s"]
    lines.append(f"  {'':24}{'median':>10}{'omni is':>9}{'memory':>11}{'error':>9}")
    for name, row in result["contenders"].items():
        levels = f", at most {row['levels']:.2f} levels" if "levels" in row else ""
        lines.append(
            f"  {name:24}{row['median_s']:8.2f} s{row['median_s'] / ours:8.2f}x"
            f"{row['memory_bytes'] / 2**20:7.0f} MiB{row['error']:9.1e}{levels}"
        )
    return "\n".join(lines)
