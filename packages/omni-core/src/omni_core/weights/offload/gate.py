"""Stands before a module's forward, and has its weights loaded first."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from omni_core.weights.offload.group import Group

_ATTRIBUTE = "_omni_gate"


class Gate:
    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.strategy: Any = None
        self.group: Group | None = None
        self.relay: Callable[[Callable[..., Any], Any, Any], Any] | None = None
        """Is given the call and its arguments, and has the rank that owns the module make it."""
        self._inner = module.forward
        self._had_forward = "forward" in vars(module)

    @classmethod
    def of(cls, module: nn.Module) -> "Gate":
        gate: Gate | None = vars(module).get(_ATTRIBUTE)
        if gate is None:
            gate = vars(module)[_ATTRIBUTE] = cls(module)
            module.forward = MethodType(_entry(type(module).forward), gate)
            vars(module)["compile"] = gate.compile
            gate._stay_outside_compiled_code()
        return gate

    @classmethod
    def put(cls, module: nn.Module, strategy: Any, group: Group) -> None:
        gate = cls.of(module)
        gate.strategy, gate.group = strategy, group

    @staticmethod
    def take(module: Any) -> None:
        """One that another library has wrapped since stays, and does nothing."""
        if _ATTRIBUTE not in vars(module):
            return
        gate: Any = vars(module)[_ATTRIBUTE]
        gate.strategy = gate.group = None
        if gate.relay is None and isinstance(getattr(module.forward, "__self__", None), Gate):
            gate._leave()

    def _leave(self) -> None:
        del self.module.forward, self.module.compile, vars(self.module)[_ATTRIBUTE]
        if self._had_forward:
            self.module.forward = self._inner

    def compile(self, *args: Any, **kwargs: Any) -> None:
        type(self.module).compile(self.module, *args, **kwargs)
        self._stay_outside_compiled_code()

    def _stay_outside_compiled_code(self) -> None:
        """`Module.compile` takes in hooks and `forward` alike, so its result is wrapped too."""
        if (compiled := self.module._compiled_call_impl) is not None:
            self.module._compiled_call_impl = partial(self._through, compiled)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.relay is not None:
            return self.relay(partial(self._through, self._inner), args, kwargs)
        if self.group is None or (torch.compiler.is_compiling() and self.group.loaded):
            return self._inner(*args, **kwargs)
        return self._through(self._inner, *args, **kwargs)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _through(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        strategy, group = self.strategy, self.group
        if group is None:
            return function(*args, **kwargs)
        with strategy.lock:
            outermost = not group.loaded
            try:
                args, kwargs = strategy.enter(group, args, kwargs)
                return function(*args, **kwargs)
            finally:
                if outermost:
                    strategy.leave(group)


@cache
def _entry(stock: Any) -> Any:
    def entry(gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
        return gate(*args, **kwargs)

    # Libraries choose which arguments to pass by reading `forward`'s signature.
    entry.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return entry
