"""Two Ulysses ranks beside one rank, and beside diffusers' context parallelism on the same two."""

import copy
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from omni_core.bench.scaling import Row, relative_error
from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.distributed import ulysses
from omni_core.integrations.optimize import optimize
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh, join
from omni_core.plugin import InputError
from omni_core.runtime.executors.placement import visible_cores

# Wan 2.1 1.3B, with 2 of its 30 blocks. Latents of 4 x 64 x 64 are 4,096 tokens.
MODEL = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 2}
LATENTS, WORDS = (4, 64, 64), 512
_ONE, _TWO, _PEER = "one rank", "two ranks", "diffusers, two ranks"
_BOTH = "one rank's work on both at once"  # Cores slow each other, even with no exchange.


def run(platform: str, rounds: int | None) -> list[Row]:
    return [compare(MODEL, LATENTS, platform, rounds or 5)]


def compare(model: dict[str, int], latents: tuple[int, ...], platform: str, rounds: int) -> Row:
    selector = open_platform(platform)
    if selector.backend.device_type != "cpu" and selector.platform.device_count() < 2:
        raise InputError("Two ranks need two devices. Pass `--platform cpu` to use two cores.")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        seats = (
            RankAssignment(rank=rank, rendezvous=f"file://{folder}/store") for rank in range(2)
        )
        ranks = [pool.submit(_rank, seat, model, latents, platform, rounds) for seat in seats]
        for rank in as_completed(ranks):
            if rank.exception():  # The other would wait for it for ever.
                for process in pool._processes.values():
                    process.kill()
            rank.result()
        return ranks[0].result()


class _Metered(RankGroup):
    """Its time includes waiting for the other rank."""

    seconds, sent = 0.0, 0
    synchronize: Callable[[], None]

    def all_gather(self, output: Tensor, part: Tensor, *rest: Any) -> Any:
        self.sent += part.nbytes
        return self._timed(super().all_gather, output, part, *rest)

    def all_to_all(self, output: Tensor, parts: Tensor, *sizes: Any) -> Any:
        self.sent += parts.nbytes - sizes[1][self.rank] * parts.itemsize
        return self._timed(super().all_to_all, output, parts, *sizes)

    def _timed(self, collective: Callable[..., Any], *args: Any) -> None:
        self.synchronize()
        started = perf_counter()
        collective(*args)
        self.synchronize()
        self.seconds += perf_counter() - started


def _context_parallel(model: Any, rank: int) -> Any:
    """What `enable_parallelism` does, which itself fails on a machine with no accelerator."""
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.hooks.context_parallel import apply_context_parallel
    from torch.distributed.device_mesh import init_device_mesh

    context: Any = ContextParallelConfig(ulysses_degree=2)
    config: Any = ParallelConfig(context_parallel_config=context)
    mesh = init_device_mesh("cpu", context.mesh_shape, mesh_dim_names=context.mesh_dim_names)
    config.setup(rank, 2, torch.device("cpu"), mesh=mesh)
    for processor in model.attn_processors.values():
        processor._parallel_config = config
    apply_context_parallel(model, context, model._cp_plan)
    return model


@torch.no_grad()
def _rank(
    seat: RankAssignment,
    config: dict[str, int],
    latents: tuple[int, ...],
    platform: str,
    rounds: int,
) -> Row:
    import diffusers

    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # gloo's threads start later, and share this core.
        os.sched_setaffinity(0, [(visible_cores() * 2)[seat.rank]])
    selector = open_platform(platform)
    device, synchronize = selector.platform.device(), selector.platform.synchronize
    if device.type != "cpu":
        torch.accelerator.set_device_index(seat.rank)
    ranks = join(Parallel(ulysses=2), seat, selector.backend.collective_backend)
    team = _Metered(ranks.ulysses.members, seat.rank, ranks.ulysses.group)
    team.synchronize = synchronize

    torch.manual_seed(0)
    stock = diffusers.WanTransformer3DModel(**config).eval().to(device)
    words = torch.randn(1, WORDS, stock.config.text_dim)
    inputs = [x.to(device) for x in (torch.randn(1, 16, *latents), torch.tensor([500]), words)]
    models = {name: optimize(copy.deepcopy(stock), platform=platform) for name in (_ONE, _TWO)}
    ulysses.install(None, {"transformer": models[_TWO]}, Mesh(ulysses=team))
    models[_BOTH] = models[_ONE]
    if device.type == "cpu":  # Its mesh is made of the default group, which is gloo's.
        models[_PEER] = _context_parallel(stock, seat.rank)

    seconds: dict[str, list[float]] = {name: [] for name in models}
    outputs, errors, waits = {}, [], []
    for turn in range(1 + rounds):  # The first warms up.
        team.seconds, team.sent = 0, 0
        for name in reversed(models) if turn % 2 else models:
            ranks.control.each(None)
            started = perf_counter()
            if name != _ONE or seat.rank == 0:
                outputs[name] = models[name](*inputs, return_dict=False)[0]
            synchronize()
            if name == _BOTH:
                ranks.control.each(None)
            seconds[name].append(perf_counter() - started)
        waits.append(team.seconds)
        errors += [relative_error(own, outputs.get(_ONE, own)) for own in outputs.values()]
    ranks.control.each(None)

    def speed_over(other: str, own: str = _TWO) -> float:
        pairs = zip(seconds[other][1:], seconds[own][1:], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    peers = {"one's": _ONE, "diffusers'": _PEER}
    tokens, width = torch.Size(latents).numel() // 4, 128 * config["num_attention_heads"]
    return {
        "title": f"One step of a {tokens:,}-token Wan transformer, {width:,} wide, "
        f"{config['num_layers']} blocks, one core a rank",
        "measurements": {
            **{name: (1000 * statistics.median(own[1:]), "ms") for name, own in seconds.items()},
            "in collectives, waits included": (1000 * statistics.median(waits[1:]), "ms"),
            "sent by each rank": (team.sent / 2**20, "MiB"),
        },
        "ratios": {
            **{
                f"two ranks' speed over {whose}": speed_over(name)
                for whose, name in peers.items()
                if name in models
            },
            "ceiling: two unconnected ranks' over one's": 2 * speed_over(_ONE, _BOTH),
        },
        "error": float(torch.tensor(errors).max()),  # Python's `max` could drop a NaN.
    }
