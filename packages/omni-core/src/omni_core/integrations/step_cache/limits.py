"""The models on which each of diffusers' caches works. Reads their structure, never a weight."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.config.cache import (
    ATTENTION_KINDS,
    OPTIONS,
    StepCache,
    broadcast_kinds,
    check_options,
)
from omni_core.weights.offload.strategies import strategy_of
from omni_core.weights.offload.structure import unwrapped

_CONFIGS = {
    "first_block_cache": "FirstBlockCacheConfig",
    "mag_cache": "MagCacheConfig",
    "pyramid_attention_broadcast": "PyramidAttentionBroadcastConfig",
    "sea_cache": "SeaCacheConfig",
    "taylorseer_cache": "TaylorSeerCacheConfig",
    "text_kv_cache": "TextKVCacheConfig",
}
# These work between the blocks. A cached sum over the blocks would count their part twice.
_BETWEEN_BLOCKS = {"controlnet", "vace_blocks", "face_adapter", "temporal_transformer_blocks"}
# They put the step and its noise level in the cache context.
_SEA_PIPELINES = {"WanPipeline", "Cosmos3OmniPipeline"}


def denoisers(pipeline_class: type | None, components: Mapping[str, nn.Module]) -> list[Any]:
    named = (
        unwrapped(part)
        for name, part in components.items()
        if pipeline_class is None or "transformer" in name or name == "unet"
    )
    return list(dict.fromkeys(named))


def diffusers_config(cache: StepCache) -> Any:
    from diffusers import hooks

    options: dict[str, Any] = dict(cache.options)
    if "taylor_factors_dtype" in options:
        options["taylor_factors_dtype"] = getattr(torch, options["taylor_factors_dtype"])
    if "mag_ratios" in options:
        options["num_inference_steps"] = len(options["mag_ratios"])
    if cache.backend == "pyramid_attention_broadcast" and not broadcast_kinds(cache):
        options["spatial_attention_block_skip_range"] = 2
    return getattr(hooks, _CONFIGS[cache.backend])(**options)


def check(
    cache: StepCache, pipeline_class: type | None, components: Mapping[str, nn.Module]
) -> None:
    check_options(cache)
    if not (reason := _obstacle(cache, pipeline_class, components)):
        return
    others = [
        name
        for name in OPTIONS
        if name != cache.backend and not _obstacle(StepCache(name), pipeline_class, components)
    ]
    remedy = f"This model takes {', '.join(others)}" if others else "Or leave the cache out"
    raise InputError(f"{cache.backend} cannot be used: {reason}. {remedy}.")


def _obstacle(
    cache: StepCache, pipeline_class: type | None, components: Mapping[str, nn.Module]
) -> str | None:
    from diffusers import hooks

    models = denoisers(pipeline_class, components)
    if not hasattr(hooks, _CONFIGS[cache.backend]):
        return "this release of diffusers lacks it. Upgrade diffusers"
    if not models:
        return "the pipeline has no transformer"
    for model in models:
        if not hasattr(model, "enable_cache"):
            return f"diffusers has no step cache for a {type(model).__name__}"
        if cache.backend == "taylorseer_cache":
            reason = _taylorseer(cache, model)
        elif cache.backend == "pyramid_attention_broadcast":
            reason = _broadcast(cache, model)
        elif cache.backend == "text_kv_cache":
            fits = type(model).__name__ == "NucleusMoEImageTransformer2DModel"
            reason = None if fits else "it serves only Nucleus-Image"
        else:
            reason = _block_stack(cache.backend, model, components)
        if reason := reason or _wrapped(cache.backend, model, components):
            return reason
    if cache.backend == "pyramid_attention_broadcast" and pipeline_class is None:
        return "it reads the timestep from a pipeline. Give the pipeline, not its model"
    if cache.backend == "sea_cache" and pipeline_class is not None:
        fits = bool(_SEA_PIPELINES & {kind.__name__ for kind in pipeline_class.__mro__})
        return None if fits else f"{pipeline_class.__name__} does not tell it the noise level"
    if cache.backend == "mag_cache" and len(models) > 1:
        return "one list of `mag_ratios` cannot describe two transformers"
    if cache.backend == "mag_cache" and "mag_ratios" not in cache.options:
        return (
            "it needs this checkpoint's `mag_ratios`. One run with diffusers' "
            "`MagCacheConfig(calibrate=True)` prints them"
        )
    return None


def _wrapped(backend: str, model: nn.Module, components: Mapping[str, nn.Module]) -> str | None:
    accelerated = hasattr(model, "_hf_hook") and not strategy_of(model)
    if backend in ("sea_cache", "text_kv_cache") and accelerated:
        return "accelerate's offload would undo it after one request. Use `offload` instead"
    outer = next(part for part in components.values() if unwrapped(part) is model)
    contexts = [_compile_context(module) for module in outer.modules()]
    if backend == "mag_cache" and any(contexts):
        return "it would switch torch.compile off for every block. Do not compile the model"
    whole = any(getattr(context, "fullgraph", False) for context in contexts)
    if whole and (backend != "pyramid_attention_broadcast" or contexts[0]):
        return "it makes choices that no graph can hold. Compile without `fullgraph`"
    return None


def _compile_context(module: nn.Module) -> object:
    """torch's private record of how the module was compiled, or else whether it was."""
    if (call := vars(module).get("_compiled_call_impl")) is None:
        return vars(module).get("dynamo_ctx")
    return not inspect.isfunction(call) or inspect.getclosurevars(call).nonlocals.get("self", True)


def _block_stack(backend: str, model: Any, components: Mapping[str, nn.Module]) -> str | None:
    """For the caches that stand in for a whole run of blocks."""
    from diffusers.hooks import _common, _helpers

    name, children = type(model).__name__, dict(model.named_children())
    if between := _BETWEEN_BLOCKS & {*children, *components}:
        return f"`{min(between)}` changes the hidden states between the blocks that it would skip"
    blocks = [
        unwrapped(block)
        for own, child in children.items()
        if own in _common._ALL_TRANSFORMER_BLOCK_IDENTIFIERS and isinstance(child, nn.ModuleList)
        for block in child
    ]
    if len(blocks) < 2:
        return f"{name} has no run of two or more blocks"
    try:
        layouts = [_helpers.TransformerBlockRegistry.get(type(block)) for block in blocks]
    except ValueError:
        return f"diffusers does not know how to skip {name}'s blocks"
    if backend == "sea_cache":
        plain_wan = name == "WanTransformer3DModel" and (
            model.config.in_channels == model.config.out_channels
        )
        fits = plain_wan or name == "Cosmos3OmniTransformer"
        return None if fits else "it serves only Cosmos 3 and Wan's text-to-video models"
    first, last = layouts[0], layouts[-1]
    if backend == "mag_cache":
        fits = first.encoder_hidden_states_argument_name == "encoder_hidden_states"
    else:
        fits = first.hidden_states_argument_name == "hidden_states" and (
            first.return_encoder_hidden_states_index == last.return_encoder_hidden_states_index
        )
    return None if fits else f"it cannot read what {name}'s blocks take and return"


def _attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    from diffusers.hooks._common import _ATTENTION_CLASSES

    return {name: m for name, m in model.named_modules() if isinstance(m, _ATTENTION_CLASSES)}


def _taylorseer(cache: StepCache, model: nn.Module) -> str | None:
    from diffusers.hooks.taylorseer_cache import _TRANSFORMER_BLOCK_IDENTIFIERS

    config, kind = diffusers_config(cache), type(model).__name__
    names = [name for name, m in model.named_modules() if not isinstance(m, nn.ModuleList)]
    given = [*(config.cache_identifiers or ()), *(config.skip_predict_identifiers or ())]
    if config.use_lite_mode:
        if given:
            return "`use_lite_mode` chooses the layers itself. Leave the identifiers out"
        return None if "proj_out" in names else f"{kind} has no `proj_out` for `use_lite_mode`"
    last = config.disable_cache_after_step
    if last is not None and last <= config.disable_cache_before_step:
        return "`disable_cache_after_step` must be above `disable_cache_before_step`"
    for pattern in given:
        if not any(re.fullmatch(pattern, name) for name in names):
            return f"no layer of {kind} is named like {pattern!r}"
    usual = "|".join(_TRANSFORMER_BLOCK_IDENTIFIERS)
    if config.cache_identifiers or any(re.fullmatch(usual, name) for name in names):
        return None
    shapes = {re.sub(r"\.\d+", ".[0-9]+", name) for name in _attention_layers(model)}
    example = f", such as {json.dumps(sorted(shapes))}" if shapes else ""
    return f"it finds no layer of {kind} by itself. Name some in `cache_identifiers`{example}"


def _broadcast(cache: StepCache, model: nn.Module) -> str | None:
    config, layers = diffusers_config(cache), _attention_layers(model)
    for kind in ATTENTION_KINDS:
        option = f"{kind}_attention_block_skip_range"
        if getattr(config, option) is None:
            if any(name.startswith(kind) for name in cache.options):
                return f"its {kind} options do nothing without `{option}`"
            continue
        patterns = getattr(config, f"{kind}_attention_block_identifiers")
        if not any(
            bool(getattr(layer, "is_cross_attention", False)) == (kind == "cross")
            and any(re.search(pattern, name) for pattern in patterns)
            for name, layer in layers.items()
        ):
            return f"it finds no {kind} attention in {type(model).__name__} for `{option}`"
    return None
