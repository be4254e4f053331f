"""Reads and sets the private hooks and declarations that offload depends on."""

from typing import Any

from torch import nn

_PLACEMENT_HOOK = "_hf_hook"


def placement_hook(module: nn.Module) -> Any:
    """Returns the module's accelerate-style hook, or None.

    diffusers reads the hook's `execution_device` to place a pipeline's inputs, and calls its
    `pre_forward` before a VAE encodes or decodes.
    """
    return vars(module).get(_PLACEMENT_HOOK)


def set_placement_hook(module: nn.Module, hook: object | None) -> None:
    """Gives the module an accelerate-style hook, or with None takes it away."""
    if hook is None:
        vars(module).pop(_PLACEMENT_HOOK, None)
    else:
        vars(module)[_PLACEMENT_HOOK] = hook


def diffusers_moves_weights(module: nn.Module) -> bool:
    """Returns whether diffusers' group offload or layerwise casting is hooked to the module."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
    return "group_offloading" in hooks or "layerwise_casting" in hooks


def block_class_names(model: nn.Module) -> set[str]:
    """Returns the names of the classes that a stock model declares as its repeated blocks."""
    repeated = getattr(model, "_repeated_blocks", None) or ()
    unsplittable = getattr(model, "_no_split_modules", None) or ()
    return {*repeated, *unsplittable}


def run_offload_hook(module: Any) -> None:
    """Brings a module that accelerate has offloaded to its device, as its `forward` would."""
    hook = getattr(module, _PLACEMENT_HOOK, None)
    if hook:
        hook.pre_forward(module)
