"""Two ranks' host memory for one transformer: resident, with rank-local offload, and gathered.

Memory is what the system reports for each rank between calls. Pages that are mapped from the
checkpoint are listed apart, since ranks on one machine share them and the system can drop them.
On a CPU, rank-local offload reads from that file and so holds next to nothing; on an accelerator it
pins every block on every rank.
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from omni_core.bench import memory_cases as cases
from omni_core.bench.scaling import Row, relative_error
from omni_core.bench.worker import Worker
from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.config.settings import resolve
from omni_core.integrations import features
from omni_core.integrations.routing import route
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import join
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import scratch_folder
from omni_core.weights.offload.strategies import start_request

TOKENS, RANKS = 256, 2
_OFFLOADS = {
    "resident": "none",
    "rank-local": "layer",
    "all-gather": {"mode": "layer", "layer_options": {"dit": {"weight_transfer": "allgather"}}},
}


@dataclass
class _Rank:
    folder: Path
    platform: str
    rank: int

    def join(self) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self._selector = open_platform(self.platform)
        if (on := self._selector.platform).device().type != "cpu":
            torch.accelerator.set_device_index(self.rank)
        seat = RankAssignment(rank=self.rank, rendezvous=f"file://{self.folder}/ranks")
        self._ranks = join(Parallel(vae=RANKS), seat, self._selector.backend.collective_backend)
        self._device, self._models = on.device(), list[Any]()
        self._load("none", "warm")  # What the libraries take on first use is no one's weights.
        self._models.clear()

    def load(self) -> tuple[int, int]:
        """The next contender. Gives the private and the mapped bytes that it adds."""
        before = _memory()
        self._load(list(_OFFLOADS.values())[len(self._models)], "transformer")
        after = _memory()
        return after[0] - before[0], after[1] - before[1]

    def time(self) -> list[tuple[float, Any]]:
        results = []
        for call in self._models:
            self._ranks.control.each(None)
            started = time.perf_counter()
            output = call().cpu().numpy()
            results.append((time.perf_counter() - started, output))
        return results

    def _load(self, offload: object, name: str) -> None:
        from diffusers import WanTransformer3DModel

        model = WanTransformer3DModel.from_pretrained(self.folder / name)
        settings = resolve({"platform": self.platform, "offload": offload})
        parts, on = {"transformer": model}, self._selector.platform
        route(model, settings)
        features.place(model, parts, settings.offload, on, False, self._ranks.weights)
        self._models.append(cases.step(model, TOKENS, self._device))
        self._models[-1]()
        start_request(parts)  # Drops the block that was prefetched.


def _memory() -> tuple[int, int]:
    trim()
    info = psutil.Process().memory_info()
    mapped = getattr(info, "shared", 0)  # Only Linux tells them apart.
    return info.rss - mapped, mapped


def run(platform: str, rounds: int | None, heads: int = 8, layers: int = 30) -> list[Row]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_folder())))
        cases.transformer(heads, 1).save_pretrained(folder / "warm")
        (model := cases.transformer(heads, layers)).save_pretrained(folder / "transformer")
        weights = sum(weight.nbytes for weight in model.parameters())
        del model
        threads = stack.enter_context(ThreadPoolExecutor(RANKS))
        ranks = [
            stack.enter_context(closing(Worker(_Rank(folder, platform, n)))) for n in range(RANKS)
        ]

        def ask(command: str) -> list[Any]:
            return list(threads.map(lambda rank: rank.ask(command), ranks))

        ask("join")
        held = {name: max(ask("load"), key=sum) for name in _OFFLOADS}
        runs = [own for _ in range(rounds or 5) for own in ask("time")]
    measurements, seconds = {"weights": (weights / 2**20, "MiB")}, {}
    for index, (name, (private, mapped)) in enumerate(held.items()):
        seconds[name] = statistics.median(own[index][0] for own in runs)
        measurements[f"{name}, private"] = private / 2**20, "MiB"
        measurements[f"{name}, mapped from the file"] = mapped / 2**20, "MiB"
        measurements[f"{name}, a call"] = seconds[name] * 1000, "ms"
    ours, outputs = sum(held["all-gather"]), [torch.from_numpy(x) for own in runs for _, x in own]
    row = {
        "title": f"Host memory on the fuller of {RANKS} ranks: a transformer at {TOKENS} tokens",
        "measurements": measurements,
        "ratios": {
            "all-gather's host memory over the weights": ours / weights,
            **{
                f"all-gather's time over {name}'s": seconds["all-gather"] / seconds[name]
                for name in ("resident", "rank-local")
            },
        },
        "error": max(relative_error(output, outputs[0]) for output in outputs),
    }
    return [row]
