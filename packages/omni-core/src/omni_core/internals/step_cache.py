"""Reads and changes the private state of diffusers' step caches."""

from collections.abc import Callable
from typing import Any

from torch import nn

_CACHE_ATTRIBUTES = ("forward", "_diffusers_hook", "_cache_config", "_reset_stateful_cache")


def cache_attributes(module: nn.Module) -> dict[str, Any]:
    """Returns those of the instance's attributes that enabling a step cache may set."""
    return {name: vars(module)[name] for name in _CACHE_ATTRIBUTES if name in vars(module)}


def remove_cache_leftovers(module: nn.Module, before: dict[str, Any]) -> None:
    """Removes the `forward` and the registry that `disable_cache` leaves on a hooked instance.

    `before` holds its `cache_attributes` from before the cache. Those stay, as do any still in use.
    """
    attributes = vars(module)
    in_use = {
        "forward": getattr(attributes.get("forward"), "__func__", None) is not type(module).forward,
        "_diffusers_hook": bool(_hooks_on(module)),
        "_cache_config": attributes.get("_cache_config") is not None,
        "_reset_stateful_cache": False,
    }
    for name in _CACHE_ATTRIBUTES:
        if name not in before and not in_use[name]:
            attributes.pop(name, None)


def stateful_hooks(model: nn.Module) -> set[Any]:
    """Returns the hooks of diffusers, anywhere in the model, that keep state between calls."""
    return {hook for module in model.modules() for hook in _hooks_on(module) if hook._is_stateful}


def _hooks_on(module: nn.Module) -> list[Any]:
    registry = vars(module).get("_diffusers_hook")
    return [] if registry is None else list(registry.hooks.values())


def enabled_cache_config(model: Any) -> Any:
    """Returns the config of the model's step cache, or None if it has none."""
    return model._cache_config


def set_enabled_cache_config(model: Any, config: object) -> None:
    """Says which cache the model has, and so which hooks its `disable_cache` removes."""
    model._cache_config = config


def on_cache_reset(model: Any, callback: Callable[[], None]) -> None:
    """Has `callback` called when a pipeline resets the model's cache, after a successful run."""

    def reset(recurse: bool = True) -> None:
        callback()
        type(model)._reset_stateful_cache(model, recurse)

    model._reset_stateful_cache = reset


def current_context(state_manager: Any) -> Any:
    """Returns the cache context that a `StateManager` was last given, or None."""
    return state_manager._context


def steps_in_run(pipeline: object) -> int | None:
    """Returns how many steps a running pipeline makes, if it says."""
    return getattr(pipeline, "_num_timesteps", None)


def current_timestep(pipeline: object) -> Any:
    """Returns the timestep that a running pipeline has reached, or None if it does not say."""
    return getattr(pipeline, "_current_timestep", None)


def skippable_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that a cache for a run of blocks would hook, in order."""
    from diffusers.hooks._common import _ALL_TRANSFORMER_BLOCK_IDENTIFIERS

    blocks: list[nn.Module] = []
    for name, child in model.named_children():
        if name in _ALL_TRANSFORMER_BLOCK_IDENTIFIERS and isinstance(child, nn.ModuleList):
            blocks.extend(child)
    return blocks


def block_metadata(block_class: type) -> Any:
    """Returns diffusers' record of what such a block takes and returns, or None if it has none."""
    from diffusers.hooks._helpers import TransformerBlockRegistry

    try:
        return TransformerBlockRegistry.get(block_class)
    except ValueError:
        return None


def attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that the caches take for attention, by name."""
    from diffusers.hooks._common import _ATTENTION_CLASSES

    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, _ATTENTION_CLASSES)}


def taylorseer_default_patterns() -> tuple[str, ...]:
    """Returns the patterns for the names of the layers that TaylorSeer caches by default."""
    from diffusers.hooks.taylorseer_cache import _TRANSFORMER_BLOCK_IDENTIFIERS

    return tuple(_TRANSFORMER_BLOCK_IDENTIFIERS)
