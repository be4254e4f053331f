"""`omni plan`."""

import json
import math
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from omni_core.cli.generate import quiet_libraries
from omni_core.cli.settings import settings_of
from omni_core.config.options import MAX_SAMPLES, clean_options, whole_number
from omni_core.config.settings import Settings, requested_platform, resolve
from omni_core.config.values import in_bytes
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.choice import choose, installed
from omni_core.plugin.discovery import discover

if TYPE_CHECKING:
    from omni_core.planning.planner import Plan


def run(arguments: Namespace) -> int:
    if arguments.deploy is not None:
        raise InputError("--deploy is not available in this release. Give a model instead.")
    if arguments.model is None:
        raise InputError("Give a model: a Hugging Face id or a folder.")
    given = settings_of(arguments)
    options = clean_options({"size": arguments.size, "num_frames": arguments.frames})
    whole_number("n", arguments.n, 1, MAX_SAMPLES)
    candidates, name = discover(Host()), requested_platform(arguments.platform)
    backend = choose(candidates, Host(), None) if name is None else installed(candidates, name)
    if backend.record is None:
        raise OmniError(backend.problem)
    settings = resolve(given, backend.record.defaults, command_line=True)
    if not arguments.debug:
        quiet_libraries()

    from omni_core.kernels.platforms import open_platform
    from omni_core.stages.checkpoint import Checkpoint
    from omni_core.stages.planning import available_memory, prepare

    here = open_platform(backend.name).platform if backend.available else None
    checkpoint = Checkpoint(arguments.model, settings, weights=False)
    available = available_memory(settings, here)
    platform: Any = here or backend.record.factory()
    planner = prepare(checkpoint, checkpoint.skeletons, settings, platform, available)
    plan = planner.for_request(options, arguments.n)
    dtype = str(checkpoint.dtype).removeprefix("torch.")
    stage = {"model": arguments.model, "dtype": dtype, **_stage(settings, plan, planner.weights)}
    if arguments.json:
        print(json.dumps({"platform": backend.name, "stages": [stage]}, indent=2))
    else:
        print(_table(backend.name, stage, plan, settings))
    return 0


def _stage(settings: Settings, plan: "Plan", weights: int) -> dict[str, Any]:
    cache, tiling = settings.cache, settings.vae_tiling
    return {
        "stage_id": 0,
        "kind": "diffusion",
        "attention_backend": settings.attention,
        "offload": plan.offload.mode,
        "offload_components": list(plan.offload.components),
        "diffusion_offload_config": plan.offload.compact(),
        "vae_use_tiling": bool(plan.tile or (tiling.tiles and settings.was_argument("vae_tiling"))),
        "vae_use_slicing": tiling.slices,
        "vae_tiling": tiling.compact(),
        "vae_tile": plan.tile,
        "lora": [asdict(lora) for lora in settings.lora],
        "cache_backend": cache.backend if cache else "none",
        "cache_config": dict(cache.options) if cache else {},
        "request": asdict(plan.work),
        "weight_bytes": weights,
        "expected_peak_bytes": plan.peak,
        "available_bytes": None if math.isinf(plan.available) else int(plan.available),
        "sources": dict(settings.sources),
    }


def _table(platform: str, stage: dict[str, Any], plan: "Plan", settings: Settings) -> str:
    offload, available = plan.offload, stage["available_bytes"]
    parts = f" of {', '.join(offload.components)}" if offload.components else ""
    kept = f"; {offload.resident_layers} blocks resident" if offload.resident_layers else ""
    chosen = "auto, " if settings.offload.mode == "auto" else ""
    rows = {
        "model": stage["model"],
        "platform": platform,
        "dtype": stage["dtype"],
        "request": plan.work,
        "offload": f"{offload.mode}{parts}{kept} ({chosen}from {settings.sources['offload']})",
        "VAE tiles": f"up to {plan.tile} pixels" if plan.tile else "none",
        "LoRA": ", ".join(f"{lora.path} at {lora.scale:g}" for lora in settings.lora) or "none",
        "step cache": stage["cache_backend"],
        "weights": in_bytes(stage["weight_bytes"]),
        "expected peak": f"{in_bytes(plan.peak)}, beyond Python and its libraries",
        "available": in_bytes(available) if available else "unknown; give --max-memory",
    }
    return "\n".join(f"{name:15}{value}" for name, value in rows.items())
