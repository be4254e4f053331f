"""Sets, resets and reports the step cache of a pipeline or a model."""

from collections.abc import Mapping

from torch import nn

from omni_core.api import InputError
from omni_core.config.cache import StepCache
from omni_core.integrations.routing import pipeline_of
from omni_core.integrations.step_cache.denoiser_cache import DenoiserCache, cache_of
from omni_core.integrations.step_cache.limits import check, denoisers
from omni_core.internals.torch_modules import unwrapped


def install(obj: object, components: Mapping[str, nn.Module], cache: StepCache | None) -> None:
    """Sets, replaces or removes the cache. After a failure, the earlier one is in place."""
    wanted: dict[nn.Module, StepCache] = {}
    if cache is not None:
        pipeline_class = None if isinstance(obj, nn.Module) else type(pipeline_of(obj))
        check(cache, pipeline_class, components)
        for model in denoisers(pipeline_class, components):
            existing = cache_of(model)
            is_ours = existing is not None and existing.is_enabled
            if model.is_cache_enabled and not is_ours:
                raise InputError("The model already has a cache. Call its `disable_cache()` first.")
            wanted[model] = cache
    current = _caches_in(obj)
    if any(old.was_wrapped for old in current):
        raise InputError(
            "The cache cannot be changed, because another library has wrapped its layers since. "
            "Undo that first, or set the cache last."
        )
    previous = {old.model: old.settings for old in current if old.is_enabled}
    try:
        _replace(obj, wanted)
    except BaseException:
        _replace(obj, previous)
        raise


def installed(obj: object) -> StepCache | None:
    """Returns the cache that `install` set, unless it was removed or disabled since."""
    for denoiser_cache in _caches_in(obj):
        if denoiser_cache.is_enabled:
            return denoiser_cache.settings
    return None


def reset(obj: object) -> None:
    """Frees what the cache holds of the last request, which may have ended early."""
    for denoiser_cache in _caches_in(obj):
        denoiser_cache.reset()


def describe(obj: object) -> str | None:
    """Returns the cache's name and how often it saved work, or None if there is no cache."""
    cache = installed(obj)
    if cache is None:
        return None
    calls = sum(denoiser_cache.calls for denoiser_cache in _caches_in(obj))
    if not calls:
        return cache.backend
    reused = sum(denoiser_cache.reusing_calls for denoiser_cache in _caches_in(obj))
    return f"{cache.backend}: reused earlier work in {reused} of {calls} denoiser calls"


def _caches_in(obj: object) -> list[DenoiserCache]:
    members = [obj]
    if not isinstance(obj, nn.Module):
        members = list(getattr(pipeline_of(obj), "__dict__", {}).values())
    models = dict.fromkeys(unwrapped(member) for member in members if isinstance(member, nn.Module))
    return [cache for cache in map(cache_of, models) if cache is not None]


def _replace(obj: object, wanted: Mapping[nn.Module, StepCache]) -> None:
    for denoiser_cache in _caches_in(obj):
        denoiser_cache.remove()
    for model, cache in wanted.items():
        DenoiserCache(model, cache).enable()
