"""`omni plan`."""

import json
import math
import textwrap
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from omni_core.cli.generate import quiet_libraries
from omni_core.cli.settings import settings_of
from omni_core.config.deploy.devices import width_of
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.config.deploy.runnable import obstacles
from omni_core.config.settings import Settings, requested_platform
from omni_core.config.sources import CORE
from omni_core.config.values import in_bytes
from omni_core.options.checks import MAX_SAMPLES, clean_options, whole_number
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.choice import choose, installed
from omni_core.plugin.discovery import Candidate, discover
from omni_core.runtime.executors.placement import visible_cores
from omni_core.runtime.preflight import local_obstacles, start_obstacles

if TYPE_CHECKING:
    from omni_core.planning.planner import Plan


def run(arguments: Namespace) -> int:
    given = settings_of(arguments)
    options = clean_options({"size": arguments.size, "num_frames": arguments.frames})
    whole_number("n", arguments.n, 1, MAX_SAMPLES)
    candidates, name = discover(Host()), requested_platform(arguments.platform)
    backend = choose(candidates, Host(), None) if name is None else installed(candidates, name)
    if not arguments.debug:
        quiet_libraries()
    deployment = _resolve(arguments, given, backend)
    planned = [stage for stage in deployment.stages if stage.kind == "diffusion" and stage.model]
    if not planned and (options or arguments.n != 1):
        raise InputError("-n, --size and --frames size a diffusion model, and there is none here.")
    own = {key: value for key, value in deployment.values.items() if key != "sources"}
    own, sources = {"async_chunk": deployment.async_chunk, **own}, deployment.sources
    own |= {"ray_address": deployment.ray_address} if deployment.ray_address else {}
    reports, tables = [], [_rows(f"{'platform':15}{backend.name}", own, sources)]
    for stage in deployment.stages:
        report = {
            **stage.values,
            "replicas": stage.replicas,
            "in_process": stage.in_process,
            "not_applying": stage.not_applying,
        }
        tables.append(_rows(f"stage {stage.stage_id}", report, stage.sources))
        if stage in planned and _is_out_of_reach(stage):
            report["memory"] = f"not planned, since {stage.model} is not cached or within reach"
            tables.append(f"{'memory':15}{report['memory']}")
        elif stage in planned:
            its_own = installed(candidates, stage.platform)
            plan, memory = _memory(stage, its_own, options, arguments.n)
            report |= memory
            tables.append(_table(stage.platform, report, plan, stage.settings))
        reports.append(report | {"sources": {**stage.settings.sources, **stage.sources}})
    blocked = [*obstacles(deployment), *start_obstacles(deployment)]
    for stage in deployment.stages:
        if not blocked and installed(candidates, stage.platform).available:
            blocked += local_obstacles(stage)
    blocked += _unmet(deployment, backend)
    if arguments.json:
        whole = {"platform": backend.name, "stages": reports, **own, "sources": sources}
        print(json.dumps(whole | {"cannot_run": blocked}, indent=2))
    else:
        tables += ["\n  ".join(["cannot run as it is", *blocked])] if blocked else []
        print(*tables, sep="\n\n")
    if blocked:
        raise InputError(blocked[0])
    return 0


def _resolve(arguments: Namespace, given: dict[str, Any], backend: Candidate) -> Deployment:
    assert backend.record is not None
    resolve = partial(
        resolve_deployment,
        arguments.model,
        arguments.deploy,
        given,
        backend.record,
        kinds_of=cache(_kinds_of),
        command_line=True,
        count_of=lambda name: _count(installed(discover(Host()), name)),
    )
    if backend.record.device_type == "cpu":
        return resolve(device_count=_count(backend))
    deployment = resolve(device_count=None)
    # Counting imports torch, so it waits for a stage that needs more than the first device.
    if backend.available and any(
        width_of(stage.values) > 1 or any(map(any, stage.replicas)) for stage in deployment.stages
    ):
        return resolve(device_count=_count(backend))
    return deployment


def _count(backend: Candidate) -> int | None:
    assert backend.record is not None
    if backend.record.device_type == "cpu":
        return len(visible_cores())
    if not backend.available:
        return None
    from omni_core.kernels.platforms import open_platform

    return open_platform(backend.name).platform.device_count()


def _unmet(deployment: Deployment, backend: Candidate) -> list[str]:
    """A cluster is asked only if its address was given."""
    if not (deployment.ray_address and any(stage.on_ray for stage in deployment.stages)):
        return []
    from omni_core.runtime.executors.factory import on_cluster

    assert backend.record is not None
    try:
        with on_cluster(deployment, backend.record) as cluster:
            return list(cluster.obstacles())
    except InputError:
        raise
    except OmniError as error:
        return [str(error)]


def _kinds_of(model: str, revision: str | None) -> Sequence[str]:
    from omni_core.runtime.recognition import kinds_of

    return kinds_of(model, revision)


def _is_out_of_reach(stage: StageConfig) -> bool:
    """A recipe's own model is known to exist, so its settings are worth showing without it."""
    from omni_core.runtime.recognition import is_out_of_reach

    return stage.sources["model"].startswith("recipes/") and is_out_of_reach(stage)


def _memory(
    stage: StageConfig, backend: Candidate, options: dict[str, Any], n: int
) -> tuple["Plan", dict[str, Any]]:
    from omni_core.kernels.platforms import open_platform
    from omni_core.runtime.stage_loading import diffusion_class_of
    from omni_core.stages.diffusion.planning import available_memory, prepare

    assert backend.record is not None
    assert stage.model is not None
    here = open_platform(backend.name).platform if backend.available else None
    checkpoint, settings = diffusion_class_of(stage).inspect_checkpoint(stage)
    # A node's memory is not this machine's.
    available = available_memory(settings, None if stage.on_ray else here, stage.parallel)
    platform: Any = here or backend.record.factory()
    planner = prepare(
        checkpoint, checkpoint.skeletons, settings, platform, available, stage.parallel
    )
    plan = planner.for_request(stage.values["default_sampling_params"] | options, n)
    return plan, {
        "dtype": str(checkpoint.dtype).removeprefix("torch."),
        "offload": plan.offload.mode,
        "offload_components": list(plan.offload.components),
        "diffusion_offload_config": plan.offload.compact(),
        "vae_use_tiling": bool(plan.tile or stage.values["vae_use_tiling"]),
        "vae_tile": plan.tile,
        "vae_tiles_approximate": plan.vae_method.is_approximate,
        "request": asdict(plan.work),
        "weight_bytes": planner.weights,
        "expected_peak_bytes": plan.peak,
        "available_bytes": None if math.isinf(plan.available) else int(plan.available),
    }


def _rows(title: str, values: dict[str, Any], sources: Mapping[str, str]) -> str:
    """A row for each value that something chose, and then the core's defaults together."""
    rows, defaults = [title], []
    for key, value in values.items():
        text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
        if sources.get(key) == CORE:
            defaults.append(f"{key}={text}".replace(" ", ""))
        else:
            rows.append(f"  {key:28} {text:20}  {sources.get(key, '')}".rstrip())
    rest = f"{CORE}s: {', '.join(defaults)}" if defaults else ""
    indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "    "}
    return "\n".join(rows + textwrap.wrap(rest, 100, break_long_words=False, **indents))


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
        "VAE": f"decodes {plan.vae_method.describe()}",
        "LoRA": ", ".join(f"{lora.path} at {lora.scale:g}" for lora in settings.lora) or "none",
        "step cache": stage["cache_backend"],
        "weights": in_bytes(stage["weight_bytes"]),
        "expected peak": f"{in_bytes(plan.peak)}, beyond Python and its libraries",
        "available": in_bytes(available) if available else "unknown; give --max-memory",
    }
    return "\n".join(f"{name:15}{value}" for name, value in rows.items())
