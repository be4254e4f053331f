"""Reads and changes the private state of a `torch.nn.Module`.

Fused blocks call several of these for every layer at every step, and torch.compile traces them.
So they stay as short as they are, and do not use `vars`, which torch 2.8 cannot compile.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

_Module = TypeVar("_Module")


def unwrapped(module: _Module) -> _Module:
    """Returns the module inside the wrapper that `torch.compile` returns, or else the argument."""
    return getattr(module, "_orig_mod", module)


def has_forward_hooks(module: nn.Module) -> bool:
    """Returns whether a hook is registered on this module, to run before or after its forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_hooked(module: nn.Module, ignoring: Callable[[object], bool]) -> bool:
    """Returns whether a call of the module would run more than its class's `forward`.

    That is so for a hook, be it the module's or a global one, and for a `forward` that was set on
    the instance, unless `ignoring` returns True for it.
    """
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or ("forward" in state and not ignoring(state["forward"]))
    )


def hooks_after_forward(module: nn.Module) -> Iterable[Callable[..., Any]]:
    """Returns the functions that were given to the module's `register_forward_hook`."""
    return module._forward_hooks.values()


def children_of(module: nn.Module) -> Mapping[str, Any]:
    """Returns the module's children by name. Reading them here is faster than as attributes."""
    return module._modules


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """Returns a layer's `weight` and `bias`.

    A module's attribute lookup is slow enough to show in a small model's step, so this avoids it.
    """
    try:
        return layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def parameter_named(layer: Any, name: str) -> Any:
    """Returns `getattr(layer, name, None)`, several times as fast for a parameter or for none."""
    parameters = layer._parameters
    if name in parameters:
        return parameters[name]
    may_exist = name in layer.__dict__ or name in layer._buffers or hasattr(type(layer), name)
    return getattr(layer, name) if may_exist else None


def direct_tensors(module: nn.Module) -> tuple[Tensor | None, ...]:
    """Returns the module's parameters and buffers, without its children's. An unset one is None."""
    return (*module._parameters.values(), *module._buffers.values())


def map_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts every parameter, gradient and buffer in the module's tree, as `module.to` does."""
    module._apply(convert)


def has_custom_convolution(layer: nn.Module) -> bool:
    """Returns whether a convolution layer was given its own way to convolve.

    Recipes for seamless textures do that.
    """
    return "_conv_forward" in layer.__dict__


def wrap_call(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the module's call with `wrap(call)`, outside both its hooks and its `forward`."""
    module.__dict__["_call_impl"] = wrap(module._call_impl)


def wrap_compiled_call(
    module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Replaces the call that `module.compile()` made with `wrap(call)`, if there is one."""
    if module._compiled_call_impl is not None:
        module._compiled_call_impl = wrap(module._compiled_call_impl)


def is_compiled(module: nn.Module) -> bool:
    """Returns whether `module.compile()` was called, or `torch.compile` returned this module."""
    return bool(_compile_context(module))


def is_compiled_as_one_graph(module: nn.Module) -> bool:
    """Returns whether the module is known to have been compiled with `fullgraph=True`."""
    return bool(getattr(_compile_context(module), "fullgraph", False))


def _compile_context(module: nn.Module) -> object:
    """Returns torch's record of how the module was compiled.

    That is None if it was not compiled, and True if it was but the record cannot be found.
    """
    call = module.__dict__.get("_compiled_call_impl")
    if call is None:
        return module.__dict__.get("dynamo_ctx")
    if not inspect.isfunction(call):
        return True
    return inspect.getclosurevars(call).nonlocals.get("self", True)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after this one module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Returns every parameter, tied ones too, named as it was before any `torch.compile`."""
    named = model.named_parameters(remove_duplicate=False)
    return {uncompiled_name(name): parameter for name, parameter in named}


def uncompiled_name(name: str) -> str:
    """Returns a dotted or flattened name, less the levels that `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "").replace("_orig_mod_", "")
