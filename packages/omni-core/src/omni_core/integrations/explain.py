"""`explain`: reports which kernel each operator ran, and why the others refused."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from omni_core.integrations.cast_weights import held_bytes
from omni_core.integrations.features import describe
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.patch import Patch, patch_of
from omni_core.integrations.routing import ROUTING, components
from omni_core.kernels.platforms import open_platform, selector_for
from omni_core.kernels.selection import Route, Selector


def explain(obj: object) -> str:
    """A report for people on an optimized pipeline, model or `Omni`. It counts calls so far."""
    lines: list[str] = []
    selectors: list[Selector] = []
    for name, component in components(obj).items():
        patches = _patches(component)
        routing = patches[0].routing if patches else vars(component).get(ROUTING)
        if routing is None:
            lines.append(f"{name}: not optimized; call optimize() on it")
            continue
        weight = next(component.parameters(), None)
        if weight is None:
            selector = open_platform(routing.platform)
        else:
            selector = selector_for(routing.platform, weight.device.type)
        if selector not in selectors:
            selectors.append(selector)
        lines.append(f"{name}: platform {selector.backend.name} ({selector.architecture})")
        lines += _operators(patches, routes(component), selector)
    owner = getattr(obj, "_pipeline", obj)
    lines += describe(owner, components(obj), vars(owner).get(ADAPTERS))
    if cast := held_bytes():
        lines.append(f"Weights cast for autocast, in this process: {cast / 2**20:.0f} MiB")
    for selector in selectors:
        if selector.compiled_routes:
            lines.append(f"Under torch.compile, in this process: platform {selector.backend.name}")
            lines += _operators([], selector.compiled_routes, selector)
        held, cap = selector.platform.kernel_memory()
        if cap:
            lines.append(
                f"Packed weights and scratch on {selector.backend.name}: {held / 2**20:.0f} MiB, "
                f"capped at {cap / 2**20:.0f} MiB"
            )
    return "\n".join(lines)


def routes(obj: object) -> Counter[Route]:
    total: Counter[Route] = Counter()
    for component in components(obj).values():
        for patch in _patches(component):
            total.update(patch.routes)
    return total


def kernel_calls(obj: object) -> Counter[str]:
    """Calls by kernel name."""
    calls: Counter[str] = Counter()
    for route, count in routes(obj).items():
        calls[route.kernel or "not routed"] += count
    return +calls


def _patches(component: nn.Module) -> list[Patch]:
    return [patch for module in component.modules() if (patch := patch_of(module))]


def _operators(patches: list[Patch], counts: Counter[Route], selector: Selector) -> Iterator[str]:
    operators = {p.operator for p in patches if not p.quiet} | {r.operator for r in counts}
    if not operators:
        yield "  nothing here can be routed, so it runs unchanged"
    for operator in sorted(operators):
        yield f"  {operator}"
        own = [(route, n) for route, n in counts.most_common() if route.operator == operator]
        if not any(count for _, count in own):
            named = patches[0].routing.attention if operator == "attention" else None
            order = named or ", ".join(kernel.name for kernel in selector.ranking(operator))
            yield f"    no calls yet; it will try {order}"
        for route, count in own:
            calls = f": {count} call{'s' * (count != 1)}" if count else ""
            yield f"    {route.kernel or 'not routed'}{calls}"
            for kernel, reason in route.refusals:
                yield f"      {kernel} refused: {reason}" if kernel else f"      {reason}"
