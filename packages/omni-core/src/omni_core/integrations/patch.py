"""Defines the patch, which stands in for one module's `forward` and counts where its work ran."""

import inspect
from collections import Counter
from dataclasses import dataclass
from functools import cache
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from omni_core.api import Problem
from omni_core.kernels.limits import autocast_dtype
from omni_core.kernels.platforms import selector_for
from omni_core.kernels.selection import Route, Selector

_ATTRIBUTE = "_omni_patch"
_MAX_ROUTES = 64


@dataclass(frozen=True)
class Routing:
    """A Routing is the choice of platform and kernels that `optimize` was asked for.

    It holds only names, so that models still copy and pickle.
    """

    platform: str | None = None
    attention: str | None = None
    graph_capture: bool | None = None
    """None leaves it to the platform."""

    def selector(self, x: Tensor) -> Selector:
        """Returns the selector that chooses kernels for tensors on the device of `x`."""
        return selector_for(self.platform, "cpu" if x.is_cpu else x.device.type)

    def serves(self, operator: str, x: Tensor) -> bool:
        """Returns whether any kernel could take such a tensor. torch.compile can trace this."""
        return bool(_serves(self.platform, operator, x.device.type, autocast_dtype(x)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves(platform: str | None, operator: str, device_type: str, dtype: torch.dtype) -> bool:
    problem = Problem(operator, device_type, dtype, frozenset(), None)
    return not selector_for(platform, device_type).choose(problem, None).is_reference


class Patch:
    """A Patch replaces the `forward` of one module instance, and never changes its class."""

    operator: ClassVar[str]
    """The operator under which `explain` lists it."""
    quiet: ClassVar[bool] = False
    """If set, `explain` mentions it only once it has counted a call."""

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        self.module: Any = module
        self.stock_forward: Any = type(module).forward
        self.role = role
        """The module's name in its parent, if that is a stock diffusers module, or else empty."""
        self.routing = routing
        self.routes: Counter[Route] = Counter()

    def attach(self) -> None:
        """Records this as the module's patch, for `patch_of`, without replacing its forward."""
        vars(self.module)[_ATTRIBUTE] = self

    def install(self) -> None:
        """Makes this the module's forward, unless another library has replaced that already."""
        self.attach()
        if "forward" in vars(self.module):
            self.not_routed("another library had already replaced the module's forward", calls=0)
        else:
            self.module.forward = self.entry

    @property
    def entry(self) -> MethodType:
        """The callable that becomes the module's `forward`.

        It is a bound method, since torch.compile would compile any other callable's block anew.
        """
        return MethodType(_entry_function(self.stock_forward), self)

    def refresh(self, routing: Routing) -> None:
        """Updates the routing, when `optimize` is called on the model again."""
        self.routing = routing

    @property
    def has_stock_class(self) -> bool:
        """Whether the module's class still has the forward that this patch stands in for.

        Some libraries change a module's class, or a class's forward, after `optimize` has run.
        """
        return type(self.module).forward is self.stock_forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Does the module's work, outside torch.compile. It takes the stock forward's arguments."""
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the forward of the module's class."""
        return self.stock_forward(self.module, *args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Does the module's work while torch.compile traces it."""
        return self.stock(*args, **kwargs)

    def count(self, route: Route, calls: int = 1) -> None:
        """Records, for `explain`, that calls took this route."""
        if len(self.routes) >= _MAX_ROUTES and route not in self.routes:
            route = route._replace(refusals=())  # Reasons that quote sizes could grow without end.
        self.routes[route] += calls

    def not_routed(self, reason: str, operator: str | None = None, calls: int = 1) -> None:
        """Records, for `explain`, why calls were never offered to a kernel."""
        self.count(Route(operator or self.operator, None, (("", reason),)), calls)


@cache
def _entry_function(stock_forward: Any) -> Any:
    """Returns a function that calls a patch, and has the signature of the stock forward."""

    def entry(owner: Any, /, *args: Any, **kwargs: Any) -> Any:  # pickle finds it by this name.
        # `owner` is the module where accelerate has taken this function and bound it anew.
        patch = owner if isinstance(owner, Patch) else getattr(owner, _ATTRIBUTE)
        module = patch.module
        if type(module).forward is not patch.stock_forward:  # `has_stock_class`, without a call.
            return type(module).forward(module, *args, **kwargs)
        if is_compiling():
            return patch.compiled(*args, **kwargs)
        return patch.forward(*args, **kwargs)

    # Libraries choose which arguments to pass by reading `forward`'s signature.
    entry.__signature__ = inspect.signature(stock_forward)  # type: ignore[attr-defined]
    return entry


def is_patch_entry(forward: object) -> bool:
    """Returns whether a module's `forward` is a patch's, with no other wrapper around it."""
    return isinstance(forward, MethodType) and isinstance(forward.__self__, Patch)


def patch_of(module: nn.Module) -> Patch | None:
    """Returns the patch on this module itself, if it has one."""
    return module.__dict__.get(_ATTRIBUTE)  # torch 2.8 cannot compile `vars`.


@cache
def parameter_names(forward: Any) -> tuple[str, ...]:
    """Returns the names of the parameters of a class's `forward`, in order, without `self`."""
    return tuple(inspect.signature(forward).parameters)[1:]
