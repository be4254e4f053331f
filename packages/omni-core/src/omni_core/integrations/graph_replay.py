"""Replays a model's forward as a captured graph, for as long as nothing in the model changes."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_core.api import Captured, Platform
from omni_core.config.settings import resolve
from omni_core.integrations.cast_weights import CAPTURER_CHECKS_CASTS, CastOnce, cast_once
from omni_core.integrations.class_names import is_stock
from omni_core.integrations.fusions.base import UnfusableError, is_hooked, require
from omni_core.integrations.patch import Patch, Routing, patch_of
from omni_core.internals.torch_modules import direct_tensors
from omni_core.internals.torch_tensors import address_of
from omni_core.kernels.limits import outline
from omni_core.kernels.selection import Route

_SCALARS = (bool, int, float, str, type(None))
_REPLAYED = Route("graph", "replayed", ())
_EAGER = Route("graph", "eager", ())


class _Capture(NamedTuple):
    fingerprint: list[object]
    """The state of the model for which the graphs are right."""
    graphs: Captured
    weights_watch: object
    """A weak reference that discards this capture when the weights' storage is freed."""


class GraphReplay(Patch):
    """Replays a whole model as a graph, if the platform or the user asks for that.

    It suits short calls, repeated with the same shapes, that never wait for the device.
    """

    operator = "graph"
    quiet = True

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        super().__init__(module, role, routing)
        self._capture: _Capture | None = None
        self._backend_defaults: dict[str, bool] = {}
        """By a backend's name, whether it wants graphs. Resolving that is too slow for a step."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not self._is_wanted(x):
            return self.stock(*args, **kwargs)
        platform = self.routing.selector(x).platform
        try:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            special = outline("graph", *tensors).features - {"autocast", "mixed_dtypes"}
            require(not special and not torch.is_grad_enabled(), "gradients or tracing are on")
            args = tuple(_graph_argument(value, x.device) for value in args)
            kwargs = {name: _graph_argument(value, x.device) for name, value in kwargs.items()}
            fingerprint = self._fingerprint(platform)
        except UnfusableError as reason:
            self._capture = None
            self.not_routed(str(reason))
            return self.stock(*args, **kwargs)

        graphs = self._graphs_for(fingerprint, platform)
        replays_before = graphs.replays
        token = CAPTURER_CHECKS_CASTS.set(torch.is_autocast_cache_enabled())
        try:
            output = graphs(*args, **kwargs)
        finally:
            CAPTURER_CHECKS_CASTS.reset(token)
        if graphs.failure:
            self.not_routed(f"its capture failed ({graphs.failure})")
        else:
            self.count(_REPLAYED if graphs.replays > replays_before else _EAGER)
        return output

    def _is_wanted(self, x: Tensor) -> bool:
        backend = self.routing.selector(x).backend
        if x.device.type != backend.device_type:
            return False
        if self.routing.graph_capture is not None:
            return self.routing.graph_capture
        if backend.name not in self._backend_defaults:
            self._backend_defaults[backend.name] = resolve({}, backend.defaults).graph_capture
        return self._backend_defaults[backend.name]

    def _graphs_for(self, fingerprint: list[object], platform: Platform) -> Captured:
        """Returns the graphs captured so far, or starts afresh if the model has changed."""
        capture = self._capture
        if capture is None or capture.fingerprint != fingerprint:
            # Moving the weights away frees this storage, and should free the graphs too.
            storage = next(self.module.parameters()).untyped_storage()
            watch = weakref.ref(storage, self._discard_capture)
            capture = _Capture(fingerprint, Captured(self.stock, platform), watch)
            self._capture = capture
        return capture.graphs

    def _discard_capture(self, _: object) -> None:
        self._capture = None

    def _fingerprint(self, platform: Platform) -> list[object]:
        """Returns all that a graph has built in: addresses, and the settings that Python read."""
        state: list[object] = [platform, self.routing, dict(getattr(self.module, "config", {}))]
        for module in self.module.modules():
            require(not module.training, "it is in training mode")
            if module is not self.module:
                require(self._knows(type(module)), f"it holds a {type(module).__name__}")
                require(not is_hooked(module), "one of its layers has a hook")
            state += _scalar_settings(module)
            processor = vars(module).get("processor")
            if processor is not None:
                require(self._knows(type(processor)), "it has a processor of its own")
                state += _scalar_settings(processor)
            is_cast = isinstance(patch_of(module), CastOnce)
            for tensor in direct_tensors(module):
                if tensor is None:
                    continue
                require(type(tensor) in (Tensor, nn.Parameter), "its weights are not plain")
                used = cast_once(tensor, platform) if is_cast else tensor
                # `data_ptr` would count as a write, and discard the cast.
                address = address_of(used)
                state += address, used.storage_offset(), used.dtype, used.shape, used.stride()
        return state

    def _knows(self, cls: type) -> bool:
        """Returns whether a class is stock, or from the package of the model that is replayed."""
        return is_stock(cls) or _package_of(cls) == _package_of(type(self.module))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_capture": None}


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _scalar_settings(owner: object) -> list[object]:
    return [type(owner), *[value for value in vars(owner).values() if isinstance(value, _SCALARS)]]


def _graph_argument(value: object, device: torch.device) -> object:
    if isinstance(value, Tensor):
        return value.to(device) if value.ndim == 0 else value  # A timestep, often on the host.
    require(isinstance(value, bool | None), "one of its arguments is not a tensor")
    return value
