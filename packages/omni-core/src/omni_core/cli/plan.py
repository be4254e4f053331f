"""Runs `omni plan`, which shows what would run and with which settings, without loading it."""

import json
import textwrap
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from omni_core.cli.generate import quiet_libraries
from omni_core.cli.settings import settings_of
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import MEMORY_SHARE, Deployment, StageConfig, shown
from omni_core.config.deploy.runnable import obstacles
from omni_core.config.deploy.several import one_or_several
from omni_core.config.settings import requested_platform
from omni_core.config.sources import CORE, Source, SourceKind
from omni_core.config.values import byte_count
from omni_core.options.checks import clean_options, whole_number
from omni_core.options.request import MAX_SAMPLES
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.choice import choose, installed
from omni_core.plugin.discovery import Candidate, discover
from omni_core.runtime import recognition
from omni_core.runtime.executors.placement import visible_cores
from omni_core.runtime.preflight import local_obstacles, providers_to_check, start_obstacles

if TYPE_CHECKING:
    from omni_core.cli.plan_devices import DeviceFit

_LINE_WIDTH = 100


def run(arguments: Namespace) -> int:
    """Prints the plan, and then raises `InputError` if the deployment cannot run."""
    settings = settings_of(arguments)
    options = clean_options({"size": arguments.size, "num_frames": arguments.frames})
    whole_number("n", arguments.n, 1, MAX_SAMPLES)
    device_memory = None
    if arguments.device_memory is not None:
        device_memory = byte_count("--device-memory", arguments.device_memory)
    candidates = discover(Host())
    platform = requested_platform(arguments.platform)
    # A platform that is named can be planned for without its hardware.
    backend = (
        choose(candidates, Host(), None) if platform is None else installed(candidates, platform)
    )
    if not arguments.debug:
        quiet_libraries()
    deployment = _resolve(arguments, settings, backend, candidates)
    stages = tuple(_fitted_to_device(stage, candidates) for stage in deployment.stages)
    deployment = replace(deployment, stages=stages)
    if (options or arguments.n != 1) and not any(map(_has_memory_plan, deployment.stages)):
        raise InputError("-n, --size and --frames size a diffusion model, and there is none here.")

    top_level = {"async_chunk": deployment.async_chunk, **deployment.values}
    if deployment.ray_address:
        top_level["ray_address"] = deployment.ray_address
    tables = [_table(f"{'platform':15}{backend.name}", top_level, deployment.sources)]
    if deployment.models:
        tables.append(_table_of_models(deployment))
    reports, stage_tables, devices = _plan_stages(
        deployment, candidates, options, arguments.n, device_memory
    )
    tables += stage_tables + [device.table() for device in devices]

    cannot_run = _all_obstacles(deployment, backend, candidates)
    if arguments.json:
        document = {"platform": backend.name, "stages": reports, **top_level}
        document |= {"sources": deployment.sources, "cannot_run": cannot_run}
        if deployment.models:
            document["models"] = [asdict(model) for model in deployment.models]
        document["devices"] = [device.report() for device in devices]
        print(json.dumps(document, indent=2))
    else:
        if cannot_run:
            tables.append("\n  ".join(["cannot run as it is", *cannot_run]))
        print(*tables, sep="\n\n")
    if cannot_run:
        raise InputError(cannot_run[0])
    return 0


def _plan_stages(
    deployment: Deployment,
    candidates: Sequence[Candidate],
    options: dict[str, Any],
    samples: int,
    device_memory: int | None,
) -> "tuple[list[dict[str, Any]], list[str], list[DeviceFit]]":
    """Returns the stages' entries for `--json`, their tables, and how they use each device."""
    # These import torch, which a mistake in the settings should not have to wait for.
    from omni_core.cli.plan_devices import describe_estimate, device_fits, estimate_report
    from omni_core.cli.plan_diffusion import DiffusionReport
    from omni_core.runtime.tenants import estimate_of

    diffusion, estimates, unknown_reasons = {}, {}, {}
    for stage in deployment.stages:
        backend = installed(candidates, stage.platform)
        assert backend.record is not None
        if _has_memory_plan(stage):
            diffusion[stage.stage_id] = DiffusionReport(stage, backend, options, device_memory)
            estimate, reason = diffusion[stage.stage_id].estimate()
        else:
            estimate, reason = estimate_of(stage, backend.record)
        estimates[stage.stage_id], unknown_reasons[stage.stage_id] = estimate, reason
    devices = device_fits(deployment.stages, estimates, candidates, device_memory)

    reports, tables = [], []
    for stage in deployment.stages:
        stage_id = stage.stage_id
        shares = [device.shares() for device in devices]
        share = min((each[stage_id] for each in shares if stage_id in each), default=None)
        report = {**stage.values, **stage.placement(), "provider": _describe_provider(stage)}
        tables.append(_table(f"stage {stage_id}", report, stage.sources))
        rows = []
        if stage_id in diffusion:
            diffusion[stage_id].plan(samples, share)
            report |= diffusion[stage_id].report
            rows += diffusion[stage_id].rows
        rows.append(
            ("least memory", describe_estimate(estimates[stage_id], unknown_reasons[stage_id]))
        )
        tables.append("\n".join(f"{name:15}{text}" for name, text in rows))
        report |= estimate_report(estimates[stage_id], unknown_reasons[stage_id])
        report[MEMORY_SHARE] = share
        reports.append(report | {"sources": {**stage.settings.sources, **stage.sources}})
    return reports, tables, devices


def _has_memory_plan(stage: StageConfig) -> bool:
    return stage.kind == "diffusion" and stage.model is not None


def _resolve(
    arguments: Namespace,
    settings: Mapping[str, Any],
    backend: Candidate,
    candidates: Sequence[Candidate],
) -> Deployment:
    assert backend.record is not None
    resolve = partial(
        resolve_deployment,
        one_or_several(arguments.model),
        arguments.deploy,
        settings,
        backend.record,
        kinds_of=cache(lambda model, revision: recognition.kinds_of(model, revision)),
        command_line=True,
        count_of=lambda platform: _device_count(installed(candidates, platform)),
    )
    if backend.record.device_type == "cpu":
        return resolve(device_count=_device_count(backend))
    # Counting accelerators imports torch, so it is done only if a stage needs more than the first.
    deployment = resolve(device_count=None)
    if backend.available and any(map(_needs_more_than_device_0, deployment.stages)):
        return resolve(device_count=_device_count(backend))
    return deployment


def _fitted_to_device(stage: StageConfig, candidates: Sequence[Candidate]) -> StageConfig:
    """Returns the stage with the dtype that its accelerator needs, if that is on this machine."""
    backend = installed(candidates, stage.platform)
    assert backend.record is not None
    if stage.on_ray or not backend.available or backend.record.device_type == "cpu":
        return stage
    from omni_core.kernels.platforms import open_platform
    from omni_core.runtime.device_dtype import fit_dtype

    return fit_dtype(stage, open_platform(backend.name))


def _needs_more_than_device_0(stage: StageConfig) -> bool:
    highest_device = max(max(devices, default=0) for devices in stage.replicas)
    return devices_per_replica(stage.values) > 1 or highest_device > 0


def _device_count(backend: Candidate) -> int | None:
    """Returns how many of a backend's devices are here, or None if its hardware is absent."""
    assert backend.record is not None
    if backend.record.device_type == "cpu":
        return len(visible_cores())
    if not backend.available:
        return None
    from omni_core.kernels.platforms import open_platform

    return open_platform(backend.name).platform.device_count()


def _describe_provider(stage: StageConfig) -> str | None:
    """Returns whose code runs a stage. It names several if only the model's files could tell."""
    if stage.kind is None:
        return None
    try:
        providers = providers_to_check(stage)
    except OmniError:
        return None  # The same error is listed among the obstacles.
    return ", or ".join(provider.describe() for provider in providers)


def _all_obstacles(
    deployment: Deployment, backend: Candidate, candidates: Sequence[Candidate]
) -> list[str]:
    problems = [*obstacles(deployment), *start_obstacles(deployment)]
    for stage in deployment.stages:
        # These checks are slow and may reach the network, so they stop at the first problem.
        if not problems and installed(candidates, stage.platform).available:
            problems += local_obstacles(stage)
    return problems + _cluster_obstacles(deployment, backend)


def _cluster_obstacles(deployment: Deployment, backend: Candidate) -> list[str]:
    """Returns what a Ray cluster lacks. It is asked only if its address was given."""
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


def _table_of_models(deployment: Deployment) -> str:
    rows = ["models"]
    for model in deployment.models:
        noun = "stage" if len(model.stage_ids) == 1 else "stages"
        rows.append(f"  {model.name}: {noun} {', '.join(map(str, model.stage_ids))}")
    return "\n".join(rows)


def _table(title: str, values: Mapping[str, Any], sources: Mapping[str, Source]) -> str:
    """Returns a row for each value that something chose, and then the core's defaults together."""
    rows, defaults = [title], []
    for key, value in values.items():
        if key in sources and sources[key].kind is SourceKind.CORE:
            defaults.append(f"{key}={shown(value)}".replace(" ", ""))
        else:
            rows.append(f"  {key:28} {shown(value):20}  {sources.get(key, '')}".rstrip())
    if defaults:
        rows += textwrap.wrap(
            f"{CORE}s: {', '.join(defaults)}",
            _LINE_WIDTH,
            initial_indent="  ",
            subsequent_indent="    ",
            break_long_words=False,
        )
    return "\n".join(rows)
