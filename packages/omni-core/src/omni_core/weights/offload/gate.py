"""Intercepts a module's `forward`, so that its weights are loaded before it runs."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from omni_core.internals.torch_modules import wrap_compiled_call
from omni_core.weights.offload.group import WeightGroup

_ATTRIBUTE = "_omni_gate"


class Gate:
    """A Gate stands in for one module's `forward`, on behalf of offload or of another rank."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.strategy: Any = None
        self.group: WeightGroup | None = None
        self.relay: Callable[[Callable[..., Any], Any, Any], Any] | None = None
        """Under pipeline parallelism, takes the call and its arguments, and runs it on its rank."""
        self._forward = module.forward
        self._forward_was_patched = "forward" in vars(module)

    @classmethod
    def of(cls, module: nn.Module) -> "Gate":
        """Returns the module's gate, which is put in place on first use."""
        gate: Gate | None = vars(module).get(_ATTRIBUTE)
        if gate is None:
            gate = vars(module)[_ATTRIBUTE] = cls(module)
            module.forward = MethodType(_forward_like(type(module).forward), gate)
            vars(module)["compile"] = gate.compile
            gate.stay_outside_compiled_code()
        return gate

    @classmethod
    def attach(cls, module: nn.Module, strategy: Any, group: WeightGroup) -> None:
        """Has the strategy load the group whenever the module is called."""
        gate = cls.of(module)
        gate.strategy = strategy
        gate.group = group

    @staticmethod
    def detach(module: Any) -> None:
        """Undoes `attach`. A gate that another library has since wrapped stays, and is idle."""
        gate: Gate | None = vars(module).get(_ATTRIBUTE)
        if gate is None:
            return
        gate.strategy = None
        gate.group = None
        is_outermost = isinstance(getattr(module.forward, "__self__", None), Gate)
        if gate.relay is None and is_outermost:
            gate.remove()

    def remove(self) -> None:
        """Gives the module back the `forward` that it had."""
        del self.module.forward, self.module.compile, vars(self.module)[_ATTRIBUTE]
        if self._forward_was_patched:
            self.module.forward = self._forward

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for `Module.compile`."""
        type(self.module).compile(self.module, *args, **kwargs)
        self.stay_outside_compiled_code()

    def stay_outside_compiled_code(self) -> None:
        """Loads the weights before the module's compiled code, which would trace the gate too."""
        wrap_compiled_call(self.module, lambda compiled: partial(self._call_loaded, compiled))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.relay is not None:
            return self.relay(partial(self._call_loaded, self._forward), args, kwargs)
        if self.group is None or (torch.compiler.is_compiling() and self.group.loaded):
            return self._forward(*args, **kwargs)
        return self._call_loaded(self._forward, *args, **kwargs)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _call_loaded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        strategy, group = self.strategy, self.group
        if group is None:
            return function(*args, **kwargs)
        with strategy.lock:
            is_outermost = not group.loaded
            try:
                args, kwargs = strategy.enter(group, args, kwargs)
                return function(*args, **kwargs)
            finally:
                if is_outermost:
                    strategy.leave(group)


@cache
def _forward_like(stock_forward: Any) -> Any:
    """Returns a method that calls a gate, and has the signature of the stock `forward`.

    Libraries choose which arguments to pass by reading that signature.
    """

    def forward(gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
        return gate(*args, **kwargs)

    forward.__signature__ = inspect.signature(stock_forward)  # type: ignore[attr-defined]
    return forward
