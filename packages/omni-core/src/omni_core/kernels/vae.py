"""Describes a call to a VAE operator for kernel selection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from omni_core.api import Problem, VaeDecode, VaeEncode, VaeShape
from omni_core.internals.torch_modules import forward_hooks
from omni_core.kernels.limits import general_problem

VaeCall = VaeDecode | VaeEncode

_FEATURE_BY_NDIM = {3: "audio", 5: "video"}
_IN_VAE_CALL = ContextVar("in_vae_call", default=False)


def vae_problem(call: VaeCall) -> Problem:
    """Returns what selection needs to know about a call."""
    x = call.input
    general = general_problem(call.operator, x, next(call.vae.parameters(), None))
    features = set(general.features)
    if x.ndim in _FEATURE_BY_NDIM:
        features.add(_FEATURE_BY_NDIM[x.ndim])
    if call.conditioning:
        features.add("conditioning")
    if _has_user_hooks(call.vae):
        features.add("hooks")
    frames, height, width = (1, 1, 1, *x.shape[2:])[-3:]
    shape = VaeShape(type(call.vae).__name__, x.shape[0], x.shape[1], frames, height, width)
    return general._replace(features=frozenset(features), shape=shape)


@contextmanager
def running_vae_call() -> Iterator[None]:
    """Marks the `with` block as the run of a VAE kernel.

    A kernel that calls `vae.decode` then gets the library's method, and is not selected again.
    """
    token = _IN_VAE_CALL.set(True)
    try:
        yield
    finally:
        _IN_VAE_CALL.reset(token)


def is_in_vae_call() -> bool:
    """Returns whether a VAE kernel is running further up the stack."""
    return _IN_VAE_CALL.get()


def _has_user_hooks(vae: nn.Module) -> bool:
    for module in vae.modules():
        hooks = forward_hooks(module)
        # Libraries such as accelerate hook a module by replacing its `forward`.
        if module is not vae and "forward" in vars(module):
            hooks.append(module.forward)
        if not all(map(_is_stock, hooks)):
            return True
    return False


def _is_stock(hook: Callable[..., Any]) -> bool:
    """Returns whether a hook is omni's, or torch's weight norm. Neither changes the model."""
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", "")).startswith(("omni_core.", "torch.nn.utils."))
