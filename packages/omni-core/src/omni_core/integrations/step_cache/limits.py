"""Checks that one of diffusers' step caches works on a model, without reading any weight.

Each `*_obstacle` function returns the reason why the cache cannot be used, or None if it sees none.
"""

import json
import re
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.config.cache import (
    ATTENTION_KINDS,
    OPTIONS_BY_CACHE,
    StepCache,
    broadcast_kinds,
    check_options,
)
from omni_core.integrations.class_names import table_name
from omni_core.integrations.step_cache.traits import StepCacheTraits
from omni_core.internals.offload import placement_hook
from omni_core.internals.step_cache import (
    attention_layers,
    block_metadata,
    skippable_blocks,
    taylorseer_default_patterns,
)
from omni_core.internals.torch_modules import is_compiled, is_compiled_as_one_graph, unwrapped
from omni_core.plugin.families import family_table
from omni_core.weights.offload.strategies import Components, strategy_of

_CONFIG_CLASSES = {
    "first_block_cache": "FirstBlockCacheConfig",
    "mag_cache": "MagCacheConfig",
    "pyramid_attention_broadcast": "PyramidAttentionBroadcastConfig",
    "sea_cache": "SeaCacheConfig",
    "taylorseer_cache": "TaylorSeerCacheConfig",
    "text_kv_cache": "TextKVCacheConfig",
}
# These modules add to the hidden states between the blocks, and families' traits name more.
# The cached residual of a run of blocks includes what they added, so it would be added twice.
_BETWEEN_BLOCKS = ("controlnet", "temporal_transformer_blocks")
_DEFAULT_BROADCAST_RANGE = 2


def denoisers(pipeline_class: type | None, components: Components) -> list[Any]:
    """Returns a pipeline's transformers or UNet, each once. With no pipeline, it is the model."""
    models = (
        unwrapped(component)
        for name, component in components.items()
        if pipeline_class is None or "transformer" in name or name == "unet"
    )
    return list(dict.fromkeys(models))


def diffusers_config(cache: StepCache) -> Any:
    """Returns a new config for the cache, as a model's `enable_cache` takes it."""
    from diffusers import hooks

    options: dict[str, Any] = dict(cache.options)
    if "taylor_factors_dtype" in options:
        options["taylor_factors_dtype"] = getattr(torch, options["taylor_factors_dtype"])
    if "mag_ratios" in options:
        options["num_inference_steps"] = len(options["mag_ratios"])
    if cache.backend == "pyramid_attention_broadcast" and not broadcast_kinds(cache):
        options["spatial_attention_block_skip_range"] = _DEFAULT_BROADCAST_RANGE
    return getattr(hooks, _CONFIG_CLASSES[cache.backend])(**options)


def check(cache: StepCache, pipeline_class: type | None, components: Components) -> None:
    """Refuses a cache that cannot work on this pipeline or model, and names those that can."""
    check_options(cache)
    reason = _obstacle(cache, pipeline_class, components)
    if reason is None:
        return
    others = [
        backend
        for backend in OPTIONS_BY_CACHE
        if backend != cache.backend
        and _obstacle(StepCache(backend), pipeline_class, components) is None
    ]
    remedy = f"This model takes {', '.join(others)}" if others else "Or leave the cache out"
    raise InputError(f"{cache.backend} cannot be used: {reason}. {remedy}.")


def _obstacle(cache: StepCache, pipeline_class: type | None, components: Components) -> str | None:
    from diffusers import hooks

    if not hasattr(hooks, _CONFIG_CLASSES[cache.backend]):
        return "this release of diffusers lacks it. Upgrade diffusers"
    models = denoisers(pipeline_class, components)
    if not models:
        return "the pipeline has no transformer"
    for model in models:
        reason = _model_obstacle(cache, model, components)
        if reason is None:
            reason = _wrapper_obstacle(cache.backend, model, components)
        if reason is not None:
            return reason
    return _pipeline_obstacle(cache, pipeline_class, models)


def _model_obstacle(cache: StepCache, model: nn.Module, components: Components) -> str | None:
    if not hasattr(model, "enable_cache"):
        return f"diffusers has no step cache for a {type(model).__name__}"
    if cache.backend == "taylorseer_cache":
        return _taylorseer_obstacle(cache, model)
    if cache.backend == "pyramid_attention_broadcast":
        return _broadcast_obstacle(cache, model)
    if cache.backend == "text_kv_cache":  # diffusers wrote its hooks for this one class.
        is_served = type(model).__name__ == "NucleusMoEImageTransformer2DModel"
        return None if is_served else "it serves only Nucleus-Image"
    return _block_run_obstacle(cache.backend, model, components)


def _wrapper_obstacle(backend: str, model: nn.Module, components: Components) -> str | None:
    """Looks at what accelerate and torch.compile have wrapped around the model."""
    has_accelerate_offload = placement_hook(model) is not None and strategy_of(model) is None
    if backend in ("sea_cache", "text_kv_cache") and has_accelerate_offload:
        return "accelerate's offload would undo it after one request. Use `offload` instead"
    outermost = next(module for module in components.values() if unwrapped(module) is model)
    if backend == "mag_cache" and any(map(is_compiled, outermost.modules())):
        return "it would switch torch.compile off for every block. Do not compile the model"
    # Only attention broadcast works with `fullgraph`, and only on blocks compiled one by one.
    allows_fullgraph = backend == "pyramid_attention_broadcast" and not is_compiled(outermost)
    if not allows_fullgraph and any(map(is_compiled_as_one_graph, outermost.modules())):
        return "it makes choices that no graph can hold. Compile without `fullgraph`"
    return None


def _pipeline_obstacle(
    cache: StepCache, pipeline_class: type | None, models: list[nn.Module]
) -> str | None:
    if cache.backend == "pyramid_attention_broadcast" and pipeline_class is None:
        return "it reads the timestep from a pipeline. Give the pipeline, not its model"
    if cache.backend == "sea_cache" and pipeline_class is not None:
        class_names = {table_name(base) for base in pipeline_class.__mro__}
        for model in models:
            support = _traits_of(type(model)).sea_cache
            if support is None or class_names.isdisjoint(support.pipelines):
                return f"{pipeline_class.__name__} does not tell it the noise level"
    if cache.backend == "mag_cache" and len(models) > 1:
        return "one list of `mag_ratios` cannot describe two transformers"
    if cache.backend == "mag_cache" and "mag_ratios" not in cache.options:
        return (
            "it needs this checkpoint's `mag_ratios`. One run with diffusers' "
            "`MagCacheConfig(calibrate=True)` prints them"
        )
    return None


def _block_run_obstacle(backend: str, model: nn.Module, components: Components) -> str | None:
    """Looks at the blocks, for the caches that stand in for a whole run of them."""
    model_name = type(model).__name__
    module_names = {*dict(model.named_children()), *components}
    between = module_names & _names_between_blocks(model)
    if between:
        return f"`{min(between)}` changes the hidden states between the blocks that it would skip"
    blocks = [block_metadata(type(unwrapped(block))) for block in skippable_blocks(model)]
    if len(blocks) < 2:
        return f"{model_name} has no run of two or more blocks"
    if any(block is None for block in blocks):
        return f"diffusers does not know how to skip {model_name}'s blocks"
    if backend == "sea_cache":
        return _sea_cache_obstacle(model)
    first, last = blocks[0], blocks[-1]
    if backend == "mag_cache":
        is_readable = first.encoder_hidden_states_argument_name == "encoder_hidden_states"
    else:
        is_readable = (
            first.hidden_states_argument_name == "hidden_states"
            and first.return_encoder_hidden_states_index == last.return_encoder_hidden_states_index
        )
    return None if is_readable else f"it cannot read what {model_name}'s blocks take and return"


def _traits_of(model_class: type) -> StepCacheTraits:
    traits: StepCacheTraits | None = family_table("step_caches").get(table_name(model_class))
    return traits or StepCacheTraits()


def _names_between_blocks(model: nn.Module) -> set[str]:
    names = set(_BETWEEN_BLOCKS)
    for base in type(model).__mro__:  # A subclass has its base's children too.
        names.update(_traits_of(base).between_blocks)
    return names


def _sea_cache_obstacle(model: nn.Module) -> str | None:
    support = _traits_of(type(model)).sea_cache
    if support is not None and (support.accepts is None or support.accepts(model)):
        return None
    all_traits = family_table("step_caches").values()
    titles = dict.fromkeys(traits.sea_cache.title for traits in all_traits if traits.sea_cache)
    return f"it serves only {' and '.join(titles)}"


def _taylorseer_obstacle(cache: StepCache, model: nn.Module) -> str | None:
    config = diffusers_config(cache)
    model_name = type(model).__name__
    layer_names = [
        name for name, module in model.named_modules() if not isinstance(module, nn.ModuleList)
    ]

    def finds_layer(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in layer_names)

    patterns = [*(config.cache_identifiers or ()), *(config.skip_predict_identifiers or ())]
    if config.use_lite_mode:
        if patterns:
            return "`use_lite_mode` chooses the layers itself. Leave the identifiers out"
        if "proj_out" not in layer_names:
            return f"{model_name} has no `proj_out` for `use_lite_mode`"
        return None
    last_step = config.disable_cache_after_step
    if last_step is not None and last_step <= config.disable_cache_before_step:
        return "`disable_cache_after_step` must be above `disable_cache_before_step`"
    for pattern in patterns:
        if not finds_layer(pattern):
            return f"no layer of {model_name} is named like {pattern!r}"
    if config.cache_identifiers or any(map(finds_layer, taylorseer_default_patterns())):
        return None
    suggestions = {re.sub(r"\.\d+", ".[0-9]+", name) for name in attention_layers(model)}
    example = f", such as {json.dumps(sorted(suggestions))}" if suggestions else ""
    return f"it finds no layer of {model_name} by itself. Name some in `cache_identifiers`{example}"


def _broadcast_obstacle(cache: StepCache, model: nn.Module) -> str | None:
    config = diffusers_config(cache)
    for kind in ATTENTION_KINDS:
        option = f"{kind}_attention_block_skip_range"
        if getattr(config, option) is None:
            if any(name.startswith(kind) for name in cache.options):
                return f"its {kind} options do nothing without `{option}`"
            continue
        patterns = getattr(config, f"{kind}_attention_block_identifiers")
        if not _has_attention_like(model, patterns, is_cross=kind == "cross"):
            return f"it finds no {kind} attention in {type(model).__name__} for `{option}`"
    return None


def _has_attention_like(model: nn.Module, patterns: list[str], is_cross: bool) -> bool:
    for name, layer in attention_layers(model).items():
        is_that_kind = bool(getattr(layer, "is_cross_attention", False)) == is_cross
        if is_that_kind and any(re.search(pattern, name) for pattern in patterns):
            return True
    return False
