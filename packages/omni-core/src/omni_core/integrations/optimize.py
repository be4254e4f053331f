"""`optimize` is the one line that a user adds to speed up a stock model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Never, TypeVar

from torch import nn

from omni_core.api import InputError, OffloadStrategy, Platform
from omni_core.config.keys import warn_once
from omni_core.config.layers import PIPELINE_PARTS
from omni_core.config.settings import Settings, resolve
from omni_core.integrations import features, routing
from omni_core.integrations.features import FusedLoras
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.kernels.platforms import open_platform
from omni_core.planning.planner import Plan, Planner
from omni_core.vae.tiled import tiling_of
from omni_core.weights.memory.free import room_for
from omni_core.weights.offload.choice import OffloadContext, is_removable, offload_for_instance
from omni_core.weights.offload.strategies import (
    Components,
    installed_offloads,
    lifted,
)
from omni_core.weights.offload.structure import declared_strategies
from omni_core.weights.quantized.conversion import as_if_quantized, quantize_layers
from omni_core.weights.quantized.resident import repack_resident
from omni_core.weights.quantized.selection import ChosenLayer

T = TypeVar("T")

ADAPTERS = "_omni_adapters"
"""The attribute in which a pipeline or a model keeps its `FusedLoras`."""


def optimize(
    obj: T,
    *,
    platform: str | None = None,
    attention: str | None = None,
    offload: Any = None,
    vae_tiling: Any = None,
    lora: Any = None,
    cache: Any = None,
    quantization: Any = None,
    **unsupported: Never,
) -> T:
    """Speeds up a diffusers pipeline, or a diffusers or transformers model, in place.

    Only `lora` and `quantization` change weights, and only `offload` moves them. A second call
    changes only what it names, and False turns a feature off. Quantization cannot be undone.

    Args:
        platform: The backend whose kernels run. By default, the best one for the tensors' device.
        attention: An attention kernel's name. A call that the kernel refuses is then an error.
        offload: "auto", the name of one of the platform's strategies ("module", "layer" or a
            backend's own), a mapping such as {"mode": "layer"}, or an `OffloadStrategy`.
        vae_tiling: True to follow free memory, or {"tile": pixels, "overlap": pixels}.
        lora: A path, a mapping with "path" and "scale", or a list of them.
        cache: A step cache's name, or a mapping with "backend" and its options.
        quantization: "int8", "fp8" or "int4" for the denoiser or for a model alone, a mapping with
            "method" and "ignored_layers", or a mapping from components to either.
    """
    for name in unsupported:
        _refuse_argument(name)
    if isinstance(offload, type):
        raise InputError(f"`offload` takes an object, not a class. Give {offload.__name__}().")
    arguments = {"offload": offload, "vae_tiling": vae_tiling, "lora": lora, "cache": cache}
    arguments["quantization"] = quantization
    requested = {name: value for name, value in arguments.items() if value is not None}
    values = {"platform": platform, "attention": attention, **requested}
    if offload is None or isinstance(offload, OffloadStrategy):
        values["offload"] = False  # So that OMNI_OFFLOAD is not read.
    settings = resolve(values)
    components = routing.components(obj)
    is_omni_object = routing.pipeline_of(obj) is not obj
    if is_omni_object and any(value is not False for value in requested.values()):
        raise InputError(f"Give `{min(requested)}` to Omni itself, when you create it.")

    selector = open_platform(platform or _routed_platform(components) or settings.platform)
    target = selector.platform
    if settings.offload.mode == "auto":  # The plan counts graphs, which the platform may turn on.
        captures = resolve({}, selector.backend.defaults).graph_capture
        settings = replace(settings, graph_capture=captures)
    _check_dtypes(components, target, moves_them=bool(offload))
    if isinstance(offload, OffloadStrategy):
        settings = replace(settings, offload=offload_for_instance(offload, target))
    if requested:
        _change_features(obj, components, settings, requested.keys(), target)
    else:
        routing.route(obj, settings)
    if not is_omni_object:  # Its stages have done this, and may have captured their layouts.
        repack_resident(components, target)
    return obj


def _refuse_argument(name: str) -> Never:
    if name in (*PIPELINE_PARTS, "ip_adapter_scale"):
        raise InputError(
            f"`{name}` is for a model that omni loads. Give it to Omni with the model's path or "
            "id, or change the pipeline with diffusers' own loaders before optimize()."
        )
    raise TypeError(f"optimize() got an unexpected keyword argument {name!r}")


def _check_dtypes(components: Components, platform: Platform, moves_them: bool) -> None:
    """Warns of a dtype that suits the device badly. The models keep whichever they have."""
    for model in components.values():
        weight = next((x for x in model.parameters() if x.is_floating_point()), None)
        if weight is not None and (moves_them or weight.device.type == platform.device_type):
            warning = platform.check_dtype(weight.dtype)
            if warning is not None:
                warn_once(warning)


def _change_features(
    obj: object,
    components: Components,
    settings: Settings,
    requested: Collection[str],
    platform: Platform,
) -> None:
    """Changes the requested features. What can be refused is refused before anything changes."""
    pipeline_class = None if isinstance(obj, nn.Module) else type(obj)
    features.check(settings, pipeline_class, components)
    adapters = _adapters_of(obj, pipeline_class, components)
    cache = settings.cache if "cache" in requested else step_cache.installed(obj)
    loras = settings.lora if "lora" in requested else tuple(adapters.active)
    context = OffloadContext(
        components=components,
        platform=platform,
        declared=declared_strategies(obj),
        lora=bool(loras),
        step_cache=bool(cache),
    )
    installed = next(iter(installed_offloads(components)), None)
    if "offload" in requested:
        context.check(settings.offload)
    elif installed is not None:
        context.check_abilities(installed.offload, installed.strategy)
    chosen = []
    if "quantization" in requested:
        chosen = features.layers_to_quantize(settings.quantization, components)
    adapters.edits(settings.lora)  # This refuses a LoRA that does not fit.
    plan = None
    if settings.offload.mode == "auto":
        if "vae_tiling" not in requested:
            settings = _with_installed_tiling(settings, components)
        planned = replace(settings, cache=cache, lora=loras)
        plan = _automatic_plan(pipeline_class, context, planned, chosen)

    def place() -> None:
        if "offload" not in requested:
            if installed is not None and cache and not installed.options.step_cache:
                # The strategy must learn of the new cache.
                features.place_weights(
                    obj, components, installed.offload, installed.platform, has_step_cache=True
                )
        elif installed is not None or settings.offload.mode != "none":
            offload = plan.offload if plan else settings.offload
            features.place_weights(obj, components, offload, platform, has_step_cache=bool(cache))

    routing.route(obj, settings)
    if chosen:
        with lifted(components):
            quantize_layers(chosen, platform)
            routing.route(obj, settings)  # The new layers need their patches too.
    # LoRAs go in first, unless the installed strategy would refuse them, or refuse to be replaced.
    place_first = installed is not None and not (
        "lora" in installed.strategy.abilities and is_removable(installed.strategy)
    )
    if place_first:
        place()
    if "lora" in requested:
        adapters.switch(settings.lora)
        vars(obj)[ADAPTERS] = adapters
    if not place_first:
        place()
    if "vae_tiling" in requested or plan:
        features.install_tiling(components, settings, platform, plan)
    if "cache" in requested:
        step_cache.install(obj, components, settings.cache)


def _routed_platform(components: Components) -> str | None:
    """Returns the platform that an earlier call of `optimize` named, if there was one."""
    for component in components.values():
        if routing.ROUTING in vars(component):
            name: str | None = vars(component)[routing.ROUTING].platform
            return name
    return None


def _adapters_of(obj: object, pipeline_class: type | None, components: Components) -> FusedLoras:
    """Returns the model's record of its LoRAs, or a new one if its components have changed."""
    adapters: FusedLoras | None = vars(obj).get(ADAPTERS)
    if adapters is None or adapters.components != components:
        adapters = FusedLoras(components, pipeline_class, allow_pickle=False)
    adapters.forget()
    return adapters


def _with_installed_tiling(settings: Settings, components: Components) -> Settings:
    """Returns settings under which a plan keeps the tile size that an earlier call gave."""
    for component in components.values():
        if tiler := tiling_of(component):
            return replace(settings, vae_tiling=replace(tiler.tiling, tiles=True))
    return settings


def _automatic_plan(
    pipeline_class: type | None,
    context: OffloadContext,
    settings: Settings,
    chosen: Sequence[ChosenLayer],
) -> Plan:
    components, platform = context.components, context.platform
    available = settings.max_memory or room_for(components.values(), platform)
    with as_if_quantized(chosen):
        planner = Planner(
            pipeline_class,
            components,
            settings,
            platform,
            available,
            declared=context.declared,
            copied=components,
            captured=routing.captured_components(components) if settings.graph_capture else (),
        )
    return planner.for_any_request()
