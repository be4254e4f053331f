"""Provides `explain`, which reports the kernel that each operator ran, and why others refused."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch

from torch import nn

from omni_core.api import Stage
from omni_core.integrations.cast_weights import cast_weight_bytes
from omni_core.integrations.features import describe
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.patch import Patch, patch_of
from omni_core.integrations.routing import ROUTING, components
from omni_core.kernels.platforms import open_platform, selector_for
from omni_core.kernels.selection import Route, Selector
from omni_core.weights.quantized.layers import QuantizedLayer

_MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class KernelReport:
    """A KernelReport is what one process says about one model or stage. It is plain data."""

    provider: str = ""
    """For a stage, whose code runs it."""
    lines: Sequence[str] = ()
    defaults: Sequence[str] = ()
    """For a stage, the backend's defaults that are in force on its device, with their reasons."""
    routes: Mapping[Route, int] = field(default_factory=dict)
    """How many calls of its components went each way."""
    process_lines: Sequence[str] = ()
    """What is known only for the whole process, and so is shared with any other stage there."""
    process_routes: Mapping[Route, int] = field(default_factory=dict)
    """Likewise, the calls that stages have made through `StageSetup.kernels`."""


def explain(obj: object) -> str:
    """Returns a report for people on an optimized pipeline or model, or on an `Omni`.

    It counts the calls so far. For an `Omni` it covers every stage, wherever that runs.
    """
    lines: list[str] = []
    for report in kernel_reports(obj):
        lines += [*report.lines, *report.process_lines]
    return "\n".join(lines)


@singledispatch
def routes(obj: object) -> Counter[Route]:
    """Returns how many calls have gone each way. The runtime registers its way for an `Omni`."""
    total: Counter[Route] = Counter()
    for model in components(obj).values():
        total.update(_routes_of(_patches_of(model)))
    return total


def kernel_calls(obj: object) -> Counter[str]:
    """Returns how many calls each kernel has served, by its name."""
    calls: Counter[str] = Counter()
    for route, count in routes(obj).items():
        if count:
            calls[route.kernel or "not routed"] += count
    return calls


@singledispatch
def kernel_reports(obj: object) -> list[KernelReport]:
    """Returns the reports that `explain` joins. The runtime registers its own way for an `Omni`."""
    models = components(obj)
    lines, counts, selectors = _report_on_models(models)
    lines += describe(obj, models, vars(obj).get(ADAPTERS))
    return [KernelReport(lines=lines, routes=counts, process_lines=list(_process_lines(selectors)))]


def report_on_stage(
    stage: Stage, provider: str, selector: Selector, earlier_direct_routes: Counter[Route]
) -> KernelReport:
    """Returns the report on a stage in this process, from what it declares for `explain`.

    `earlier_direct_routes` are the calls that the selector had counted before the stage started.
    """
    models = {
        name: model for name, model in stage.components.items() if isinstance(model, nn.Module)
    }
    lines, counts, selectors = _report_on_models(models)
    direct_routes = selector.direct_routes.copy() - earlier_direct_routes
    process_lines = []
    if direct_routes:
        platform = f"platform {selector.backend.name} ({selector.architecture})"
        process_lines.append(f"Called by stages themselves, in this process: {platform}")
        process_lines += _operator_lines([], direct_routes, selector)
        if selector not in selectors:
            selectors.append(selector)
    return KernelReport(
        provider=provider,
        lines=[*lines, *stage.explain()],
        routes=counts,
        process_lines=[*process_lines, *_process_lines(selectors)],
        process_routes=direct_routes,
    )


def _report_on_models(
    models: Mapping[str, nn.Module],
) -> tuple[list[str], Counter[Route], list[Selector]]:
    """Returns the lines on these models, the routes of their calls, and the selectors they use."""
    lines: list[str] = []
    total: Counter[Route] = Counter()
    selectors: list[Selector] = []
    for name, model in models.items():
        patches = _patches_of(model)
        routing = patches[0].routing if patches else vars(model).get(ROUTING)
        if routing is None:
            lines.append(f"{name}: not optimized; call optimize() on it")
            continue
        weight = next(model.parameters(), None)
        if weight is None:
            selector = open_platform(routing.platform)
        else:
            selector = selector_for(routing.platform, weight.device.type)
        if selector not in selectors:
            selectors.append(selector)
        counts = _routes_of(patches)
        total.update(counts)
        lines.append(f"{name}: platform {selector.backend.name} ({selector.architecture})")
        lines += _quantization_lines(model)
        lines += _operator_lines(patches, counts, selector)
    return lines, total, selectors


def _quantization_lines(model: nn.Module) -> list[str]:
    layers = (layer for layer in model.modules() if isinstance(layer, QuantizedLayer))
    counts = Counter(layer.format_name for layer in layers)
    return [f"  {count} layers in {name}" for name, count in counts.items()]


def _patches_of(model: nn.Module) -> list[Patch]:
    return [patch for patch in map(patch_of, model.modules()) if patch is not None]


def _routes_of(patches: Sequence[Patch]) -> Counter[Route]:
    counts: Counter[Route] = Counter()
    for patch in patches:
        counts.update(dict(patch.routes))  # A copy, since a request may be running.
    return counts


def _process_lines(selectors: Sequence[Selector]) -> Iterator[str]:
    if cast_bytes := cast_weight_bytes():
        yield f"Weights cast for autocast, in this process: {cast_bytes / _MIB:.0f} MiB"
    for selector in selectors:
        platform = selector.backend.name
        if selector.compiled_routes:
            yield f"Under torch.compile, in this process: platform {platform}"
            yield from _operator_lines([], selector.compiled_routes, selector)
        used_bytes, most_bytes = selector.platform.kernel_memory()
        if most_bytes:
            yield (
                f"Packed weights and scratch on {platform}: {used_bytes / _MIB:.0f} MiB, "
                f"capped at {most_bytes / _MIB:.0f} MiB"
            )


def _operator_lines(
    patches: Sequence[Patch], counts: Counter[Route], selector: Selector
) -> Iterator[str]:
    operators = {patch.operator for patch in patches if not patch.quiet}
    operators |= {route.operator for route in counts}
    if not operators:
        yield "  nothing here can be routed, so it runs unchanged"
    for operator in sorted(operators):
        yield f"  {operator}"
        taken = {
            route: count for route, count in counts.most_common() if route.operator == operator
        }
        if not any(taken.values()):
            chosen = patches[0].routing.attention if patches and operator == "attention" else None
            order = chosen or ", ".join(kernel.name for kernel in selector.ranking(operator))
            yield f"    no calls yet; it will try {order}"
        for route, count in taken.items():
            yield from _route_lines(route, count)


def _route_lines(route: Route, count: int) -> Iterator[str]:
    line = f"    {route.kernel or 'not routed'}"
    if count:
        line += ": 1 call" if count == 1 else f": {count} calls"
    yield line
    for kernel, reason in route.refusals:
        yield f"      {kernel} refused: {reason}" if kernel else f"      {reason}"
