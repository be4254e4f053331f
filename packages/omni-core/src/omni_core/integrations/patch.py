"""A stand-in for one module instance's `forward`, which counts where its work ran."""

import inspect
from collections import Counter
from dataclasses import dataclass
from functools import cache
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from omni_core.api import Problem
from omni_core.kernels.limits import autocast_dtype
from omni_core.kernels.platforms import selector_for
from omni_core.kernels.selection import Route, Selector

ATTRIBUTE = "_omni_patch"
_MAX_ROUTES = 64


@dataclass(frozen=True)
class Routing:
    """What `optimize` was asked for. Names only, so that models still copy and pickle."""

    platform: str | None = None
    attention: str | None = None
    graph_capture: bool | None = None
    """None leaves it to the platform."""

    def selector(self, x: Tensor) -> Selector:
        return selector_for(self.platform, "cpu" if x.is_cpu else x.device.type)

    def serves(self, operator: str, x: Tensor) -> bool:
        """For torch.compile: whether any kernel could take such a tensor."""
        return bool(_serves(self.platform, operator, x.device.type, autocast_dtype(x)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves(platform: str | None, operator: str, device_type: str, dtype: torch.dtype) -> bool:
    problem = Problem(operator, device_type, dtype, frozenset(), None)
    return not selector_for(platform, device_type).choose(problem, None).is_reference


class Patch:
    operator: ClassVar[str]
    quiet: ClassVar[bool] = False
    """`explain` mentions it only once it has counted a call."""

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        self.module: Any = module
        self._stock: Any = type(module).forward
        self.role = role  # Its name within a stock diffusers module, or empty.
        self.routing = routing
        self.routes: Counter[Route] = Counter()

    def install(self) -> None:
        vars(self.module)[ATTRIBUTE] = self
        if "forward" in vars(self.module):
            self.not_routed("another library had already replaced the module's forward", calls=0)
        else:
            self.module.forward = self.entry

    @property
    def entry(self) -> MethodType:
        """A bound method, since torch.compile would compile any other callable's block anew."""
        return MethodType(_entry(self._stock), self)

    def refresh(self, routing: Routing) -> None:
        """Called by each later `optimize`."""
        self.routing = routing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.compiled(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock(self.module, *args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def count(self, route: Route, calls: int = 1) -> None:
        if len(self.routes) >= _MAX_ROUTES and route not in self.routes:
            route = route._replace(refusals=())  # Reasons that quote sizes could grow without end.
        self.routes[route] += calls

    def not_routed(self, reason: str, operator: str | None = None, calls: int = 1) -> None:
        self.count(Route(operator or self.operator, None, (("", reason),)), calls)


@cache
def _entry(stock: Any) -> Any:
    def entry(owner: Any, /, *args: Any, **kwargs: Any) -> Any:  # pickle finds it by this name.
        # accelerate binds a forward's function to the module again.
        patch = owner if isinstance(owner, Patch) else getattr(owner, ATTRIBUTE)
        return patch(*args, **kwargs)

    # Libraries choose which arguments to pass by reading `forward`'s signature.
    entry.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return entry


def is_ours(forward: object) -> bool:
    return isinstance(forward, MethodType) and isinstance(forward.__self__, Patch)


def patch_of(module: nn.Module) -> Patch | None:
    return module.__dict__.get(ATTRIBUTE)  # torch 2.8 cannot compile `vars`.
