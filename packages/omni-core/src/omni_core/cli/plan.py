"""Runs `omni plan`, which shows what would run and with which settings, without loading it."""

import json
import math
import textwrap
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from omni_core.cli.generate import quiet_libraries
from omni_core.cli.settings import settings_of
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import Deployment, StageConfig, shown
from omni_core.config.deploy.runnable import obstacles
from omni_core.config.settings import Settings, requested_platform
from omni_core.config.sources import CORE, Source, SourceKind
from omni_core.config.values import format_bytes
from omni_core.options.checks import clean_options, whole_number
from omni_core.options.request import MAX_SAMPLES
from omni_core.plugin import Backend, Host, InputError, OmniError
from omni_core.plugin.choice import choose, installed
from omni_core.plugin.discovery import Candidate, discover
from omni_core.runtime import recognition
from omni_core.runtime.executors.placement import visible_cores
from omni_core.runtime.preflight import local_obstacles, providers_to_check, start_obstacles
from omni_core.runtime.stage_providers import plugin_provider, provider_of

if TYPE_CHECKING:
    from omni_core.kernels.selection import Selector
    from omni_core.planning.planner import Plan, Planner

_LINE_WIDTH = 100
_OPERATORS_SHOWN = ("attention", "vae_decode", "vae_encode")


def run(arguments: Namespace) -> int:
    """Prints the plan, and then raises `InputError` if the deployment cannot run."""
    settings = settings_of(arguments)
    options = clean_options({"size": arguments.size, "num_frames": arguments.frames})
    whole_number("n", arguments.n, 1, MAX_SAMPLES)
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
    reports = []
    for stage in deployment.stages:
        report = {**stage.values, **stage.placement(), "provider": _describe_provider(stage)}
        tables.append(_table(f"stage {stage.stage_id}", report, stage.sources))
        if _has_memory_plan(stage):
            diffusion = _plan_diffusion(
                stage, installed(candidates, stage.platform), options, arguments.n
            )
            report |= diffusion.report
            tables.append("\n".join(f"{name:15}{text}" for name, text in diffusion.rows))
        reports.append(report | {"sources": {**stage.settings.sources, **stage.sources}})

    cannot_run = _all_obstacles(deployment, backend, candidates)
    if arguments.json:
        document = {"platform": backend.name, "stages": reports, **top_level}
        document |= {"sources": deployment.sources, "cannot_run": cannot_run}
        print(json.dumps(document, indent=2))
    else:
        if cannot_run:
            tables.append("\n  ".join(["cannot run as it is", *cannot_run]))
        print(*tables, sep="\n\n")
    if cannot_run:
        raise InputError(cannot_run[0])
    return 0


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
        arguments.model,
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


# What follows is for diffusion stages. It needs torch, which is imported only when it is reached.


@dataclass
class _DiffusionReport:
    """Holds what `omni plan` adds for a diffusion stage, in both of its forms."""

    report: dict[str, Any] = field(default_factory=dict)
    """The keys for `--json`."""
    rows: list[tuple[str, str]] = field(default_factory=list)
    """The table's rows, each a name and a text."""

    def add_note(self, note: str) -> None:
        """Says why there is no memory plan, or how far it can be trusted."""
        self.report["memory"] = note
        self.rows.append(("memory", note))


def _plan_diffusion(
    stage: StageConfig, backend: Candidate, options: dict[str, Any], samples: int
) -> _DiffusionReport:
    """Plans one request, of this many samples with these options. It loads no weights."""
    from omni_core.kernels.platforms import open_platform
    from omni_core.weights.offload.choice import check_name

    assert backend.record is not None
    selector = open_platform(backend.name) if backend.available else None
    platform: Any = backend.record.factory() if selector is None else selector.platform
    check_name(stage.settings, platform)
    result = _DiffusionReport()
    # A recipe's own model is known to exist, so its settings are worth showing without it.
    if stage.source_of("model").kind is SourceKind.RECIPE and recognition.is_out_of_reach(stage):
        result.add_note(f"not planned, since {stage.model} is not cached or within reach")
    else:
        _add_memory_plan(result, stage, platform, selector, options, samples)
    _add_kernels(result, stage, backend.record, selector)
    return result


def _add_memory_plan(
    result: _DiffusionReport,
    stage: StageConfig,
    platform: Any,
    selector: "Selector | None",
    options: dict[str, Any],
    samples: int,
) -> None:
    from omni_core.planning.vae_memory import decode_route
    from omni_core.runtime.stage_loading import diffusion_class_of
    from omni_core.stages.diffusion.planning import available_memory, make_planner
    from omni_core.stages.diffusion.stage import DiffusionStage

    stage_class, provider = diffusion_class_of(stage), provider_of(stage)
    # Another package's stage may wrap omni's own, or may load a model that omni's cannot read.
    is_other_stage = stage_class is DiffusionStage and provider != plugin_provider("diffusion")
    try:
        checkpoint, settings = stage_class.inspect_checkpoint(stage)
    except InputError as error:
        if not is_other_stage:
            raise
        result.add_note(
            f"not planned, since {provider.name} loads this model itself. omni's own stage would "
            f"say: {error}"
        )
        return

    has_device_here = selector is not None and not stage.on_ray  # A node's memory is not ours.
    available = available_memory(settings, platform if has_device_here else None, stage.parallel)
    planner = make_planner(
        checkpoint, checkpoint.skeletons, settings, platform, available, stage.parallel
    )
    plan = planner.for_request(stage.values["default_sampling_params"] | options, samples)
    dtype = str(checkpoint.dtype).removeprefix("torch.")
    result.report |= _memory_report(stage, planner, plan, dtype)
    result.rows += _memory_rows(stage, planner, plan, dtype)
    if is_other_stage:
        result.add_note(f"as omni's own stage would use it; that of {provider.name} may differ")
    if selector is not None:
        route = decode_route(
            planner.shapes, settings, plan.work, plan.vae_room, plan.vae_method, selector
        )
        if route is not None:
            result.report["vae_kernel"] = route.kernel
            result.report["vae_kernel_refusals"] = dict(route.refusals)
            result.rows.append(("VAE kernel", f"{route.kernel}, for this request"))
            result.rows += [("", f"{kernel} refused: {why}") for kernel, why in route.refusals]


def _memory_report(
    stage: StageConfig, planner: "Planner", plan: "Plan", dtype: str
) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "offload": plan.offload.mode,
        "offload_components": list(plan.offload.components),
        "offload_weight_bytes": plan.weight_peak,
        "diffusion_offload_config": plan.offload.compact(),
        "vae_use_tiling": bool(plan.tile or stage.values["vae_use_tiling"]),
        "vae_tile": plan.tile,
        "vae_tiles_approximate": plan.vae_method.is_approximate,
        "request": asdict(plan.work),
        "weight_bytes": planner.weight_bytes,
        "expected_peak_bytes": plan.peak_bytes,
        "available_bytes": None if math.isinf(plan.available) else int(plan.available),
    }


def _memory_rows(
    stage: StageConfig, planner: "Planner", plan: "Plan", dtype: str
) -> list[tuple[str, str]]:
    loras = ", ".join(f"{lora.path} at {lora.scale:g}" for lora in stage.settings.lora)
    available = "unknown; give --max-memory"
    if not math.isinf(plan.available):
        available = format_bytes(int(plan.available))
    return [
        ("model", str(stage.model)),
        ("platform", stage.platform),
        ("dtype", dtype),
        ("request", str(plan.work)),
        ("offload", _describe_offload(plan, stage.settings)),
        ("VAE", f"decodes {plan.vae_method.describe()}"),
        ("LoRA", loras or "none"),
        ("step cache", stage.values["cache_backend"]),
        ("quantization", shown(stage.values["quantization"] or "none")),
        ("weights", format_bytes(planner.weight_bytes)),
        ("on the device", plan.describe_weights()),
        ("expected peak", f"{format_bytes(plan.peak_bytes)}, beyond Python and its libraries"),
        ("available", available),
    ]


def _describe_offload(plan: "Plan", settings: Settings) -> str:
    text = plan.offload.mode
    if plan.offload.components:
        text += f" of {', '.join(plan.offload.components)}"
    if plan.offload.resident_layers:
        text += f"; {plan.offload.resident_layers} blocks resident"
    chosen_by = "auto, from" if settings.offload.mode == "auto" else "from"
    return f"{text} ({chosen_by} {settings.sources['offload']})"


def _add_kernels(
    result: _DiffusionReport, stage: StageConfig, backend: Backend, selector: "Selector | None"
) -> None:
    """Lists the kernels that each call is offered to, in order."""
    if selector is None:  # Which kernels exist, and their order, may depend on the device.
        result.report["kernels"] = None
        text = "known only where its hardware is"
        order: Any = backend.defaults.get("kernel_order")
        if order is not None:
            text += f"; its default order is {', '.join(order.value)} ({order.reason})"
        result.rows.append(("kernels", text))
        return

    kernels = {}
    for operator in _OPERATORS_SHOWN:
        # An approximate kernel runs only when it is chosen by name.
        ranking = selector.ranking(operator)
        kernels[operator] = [kernel.name for kernel in ranking if not kernel.approximate]
    if stage.settings.attention is not None:
        kernels["attention"] = [stage.settings.attention]
    result.report["kernels"] = kernels
    result.rows += [(operator, ", then ".join(names)) for operator, names in kernels.items()]
