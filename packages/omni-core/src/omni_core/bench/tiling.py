"""Measures omni's VAE tiling beside an untiled decode, and beside diffusers' own tiles.

A workload is the name of a trained `AutoencoderKL` on the hub.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_core.bench.memory import (
    MemorySession,
    folder_on_disk,
    in_worker,
    memory_table,
    race_for_memory,
)
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import MIB
from omni_core.bench.worker import Run
from omni_core.integrations.optimize import optimize
from omni_core.vae.method import VaeMemory
from omni_core.vae.tiled import tiling_of

_CONTENDERS = ("untiled", "omni", "omni, approximate", "diffusers", "diffusers, our kernels")
_ROUNDS = 3
_TILE = 256
_PIXELS_PER_LATENT = 8
_EXACT_BYTES = 320 * MIB
"""Exact tiling's budget when 400 MiB are free, which is about what tiles of `_TILE` take."""
_BYTES_PER_PIXEL = 3 * 4
_LEVELS_PER_UNIT = 127.5  # Pixels span -1 to 1.


def _scene(width: int, height: int) -> Tensor:
    """Returns overlapping textured discs of all sizes: a standard model of photos' statistics."""
    torch.manual_seed(0)
    picture = torch.zeros(1, 3, height, width)
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    radii = (torch.rand(width * height // 400) + 1e-4).rsqrt().mul(4).sort(descending=True).values
    for radius in radii:
        top, left, *tint, brightness = torch.rand(6)
        inside = (y - top * height) ** 2 + (x - left * width) ** 2 < radius**2
        picture[0, :, inside] = (1.2 * brightness + 0.6 * torch.stack(tint) - 0.9)[:, None]
    for cell in (2, 8, 32, 128):
        noise = torch.randn(1, 1, height // cell, width // cell)
        picture += 0.06 * functional.interpolate(noise, (height, width), mode="bicubic")
    return picture.clamp(-1, 1)


def _load_vae(model: str) -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(model, use_safetensors=True)


def _save_latents(model: str, file: Path, width: int, height: int, platform: str) -> None:
    vae = optimize(_load_vae(model), platform=platform)
    np.save(file, vae.encode(_scene(width, height)).latent_dist.mean.numpy())


def _load(model: str, latents_file: Path, contender: str, platform: str) -> Run:
    vae = _load_vae(model)
    latents = torch.from_numpy(np.load(latents_file))
    if contender.startswith("diffusers"):
        vae.use_tiling = True
        vae.tile_sample_min_size = _TILE
        vae.tile_latent_min_size = _TILE // _PIXELS_PER_LATENT
    if contender != "diffusers":
        tiling = {"omni": True, "omni, approximate": {"tile": _TILE}}.get(contender)
        optimize(vae, platform=platform, vae_tiling=tiling)
    exact_tiling = tiling_of(vae) if contender == "omni" else None
    if exact_tiling:  # With no memory to spare, even the small warm-up below is tiled.
        exact_tiling.set_room(VaeMemory(usable=0, reserve=0))
    vae.decode(latents[..., :40, :2])  # Reads the weights, and makes the tiler's first-use check.
    if exact_tiling:
        exact_tiling.set_room(VaeMemory(usable=_EXACT_BYTES, reserve=0))
    return lambda: {"output": vae.decode(latents).sample}


def _run(width: int, height: int, run: SuiteRun) -> Iterator[Result]:
    for model in run.workloads:
        with folder_on_disk() as folder:
            file = folder / "latents.npy"
            in_worker(partial(_save_latents, model, file, width, height, run.platform), run.threads)
            sessions = {}
            for contender in _CONTENDERS:
                load = partial(_load, model, file, contender, run.platform)
                sessions[contender] = MemorySession(load, run.threads, counts_loading=False)
            rows = race_for_memory(sessions, run.rounds or _ROUNDS, warm_up=False)
        for row in rows.values():
            row["levels"] = _LEVELS_PER_UNIT * row["largest_difference"]
        yield {
            "title": (
                f"{model} decode to {width}x{height}: omni's exact bands in "
                f"{_EXACT_BYTES // MIB} MiB, and the others' tiles of {_TILE}"
            ),
            "output_bytes": _BYTES_PER_PIXEL * width * height,
            "contenders": rows,
        }


def _table(result: Result) -> str:
    return memory_table(result, {"off by at most": lambda row: f"{row['levels']:.2f} levels"})


SMALL = Suite(run=partial(_run, 512, 512), table=_table)
LARGE = Suite(run=partial(_run, 1024, 640), table=_table)
