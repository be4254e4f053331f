"""`optimize`: the one line that a user adds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from omni_core.api import InputError, Platform
from omni_core.config.settings import Settings, resolve
from omni_core.integrations import features
from omni_core.integrations.routing import ROUTING, components, route
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.kernels.platforms import open_platform
from omni_core.planning.planner import Plan, Planner
from omni_core.vae.tiled import tiled_of
from omni_core.weights.memory.free import free_on_device
from omni_core.weights.memory.pages import is_mapped
from omni_core.weights.offload.strategies import strategy_of
from omni_core.weights.offload.structure import declared_by

T = TypeVar("T")

ADAPTERS = "_omni_adapters"


def optimize(
    obj: T,
    *,
    platform: str | None = None,
    attention: str | None = None,
    offload: Any = None,
    vae_tiling: Any = None,
    lora: Any = None,
    cache: Any = None,
) -> T:
    """Speeds up a diffusers pipeline, or a diffusers or transformers model, in place.

    Only `lora` changes weights, and only `offload` moves them. A second call changes only what it
    names, and False turns a feature off.

    Args:
        platform: The backend whose kernels run. By default, the best one for the tensors' device.
        attention: An attention kernel's name. A call that the kernel refuses is then an error.
        offload: "auto", "module", "layer", or a mapping such as {"mode": "layer"}.
        vae_tiling: True to follow free memory, or {"tile": pixels, "overlap": pixels}.
        lora: A path, a mapping with "path" and "scale", or a list of them.
        cache: A step cache's name, or a mapping with "backend" and its options.
    """
    wanted = {"offload": offload, "vae_tiling": vae_tiling, "lora": lora, "cache": cache}
    wanted = {name: value for name, value in wanted.items() if value is not None}
    settings = resolve({"platform": platform, "attention": attention, "offload": False, **wanted})
    parts = components(obj)
    if not wanted:
        route(obj, settings)
        return obj
    if hasattr(obj, "_stage") and any(value is not False for value in wanted.values()):
        raise InputError(f"Give `{min(wanted)}` to Omni itself, when you create it.")

    kind = None if isinstance(obj, nn.Module) else type(obj)
    features.check(settings, kind, parts, declared_by(obj))
    adapters = vars(obj).get(ADAPTERS)
    if adapters is None or adapters.parts != parts:
        adapters = features.Adapters(parts, kind, allow_pickle=False)
    adapters.forget()
    adapters.edits(settings.lora)
    earlier = (vars(part)[ROUTING].platform for part in parts.values() if ROUTING in vars(part))
    device = open_platform(platform or next(earlier, None) or settings.platform).platform
    plan = None
    if settings.offload.mode == "auto":
        tiled = next(filter(None, map(tiled_of, parts.values())), None)
        if tiled and "vae_tiling" not in wanted:
            settings = replace(settings, vae_tiling=replace(tiled.tiling, tiles=True))
        cache = settings.cache if "cache" in wanted else step_cache.installed(obj)
        plan = _plan(obj, kind, parts, replace(settings, cache=cache), device)

    route(obj, settings)
    if "lora" in wanted:
        adapters.switch(settings.lora)
        vars(obj)[ADAPTERS] = adapters
    current = next(filter(None, map(strategy_of, parts.values())), None)
    cached = bool(settings.cache if "cache" in wanted else step_cache.installed(obj))
    if "offload" in wanted and (current or settings.offload.mode != "none"):
        features.place(obj, parts, (plan or settings).offload, device, cached)
    elif current and cached and not current.resident_layers:
        features.place(obj, parts, current.offload, current.platform, cached)
    if "vae_tiling" in wanted or plan:
        features.tile(parts, settings, device, plan)
    if "cache" in wanted:
        step_cache.install(obj, parts, settings.cache)
    return obj


def _plan(
    obj: object, kind: type | None, parts: Mapping[str, nn.Module], settings: Settings, on: Platform
) -> Plan:
    weights = {weight for part in parts.values() for weight in part.parameters()}
    held = sum(w.nbytes for w in weights if w.device.type == on.device_type and not is_mapped(w))
    available = settings.max_memory or free_on_device(on) + held
    planner = Planner(kind, parts, settings, on, available, declared=declared_by(obj), copied=parts)
    return planner.for_any_request()
