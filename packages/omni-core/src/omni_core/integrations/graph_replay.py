"""Replays a model's forward as a captured graph, for as long as nothing in the model changes."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_core.api import Captured, Platform
from omni_core.config.settings import resolve
from omni_core.integrations.cast_weights import CAPTURER_CHECKS_CASTS, cast_once
from omni_core.integrations.class_names import is_stock
from omni_core.integrations.fusions.base import UnfusableError, require
from omni_core.integrations.linear_layers import LinearLayer
from omni_core.integrations.patch import Patch, Routing, is_patch_entry, patch_of
from omni_core.internals.torch_modules import direct_tensors, is_hooked
from omni_core.internals.torch_tensors import address_of
from omni_core.kernels.limits import general_problem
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
        self._wanted_by_backend: dict[str, bool] = {}
        """Each backend's default for `graph_capture`, which is too slow to resolve at each step."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not self._is_wanted(x):
            return self.stock(*args, **kwargs)
        platform = self.routing.selector(x).platform
        try:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            obstacles = general_problem("graph", *tensors).features - {"autocast", "mixed_dtypes"}
            require(not obstacles and not torch.is_grad_enabled(), "gradients or tracing are on")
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
        if backend.name not in self._wanted_by_backend:
            self._wanted_by_backend[backend.name] = resolve({}, backend.defaults).graph_capture
        return self._wanted_by_backend[backend.name]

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
        """Returns all that a graph has built in: addresses, and the settings that Python read.

        It visits every layer before every replay, so it makes few calls, and none to `require`.
        """
        model = self.module
        state: list[object] = [platform, self.routing, dict(getattr(model, "config", {}))]
        for module in model.modules():
            if module.training:
                raise UnfusableError("it is in training mode")
            if not (is_stock(type(module)) or _share_package(module, model)):
                raise UnfusableError(f"it holds a {type(module).__name__}")
            if module is not model and is_hooked(module, ignoring=is_patch_entry):
                raise UnfusableError("one of its layers has a hook")
            state += _scalar_settings(module)
            processor = vars(module).get("processor")
            if processor is not None:
                if not (is_stock(type(processor)) or _share_package(processor, model)):
                    raise UnfusableError("it has a processor of its own")
                state += _scalar_settings(processor)
            is_cast = type(patch_of(module)) is LinearLayer
            for tensor in direct_tensors(module):
                if tensor is None:
                    continue
                if type(tensor) not in (Tensor, nn.Parameter):
                    raise UnfusableError("its weights are not plain")
                used = cast_once(tensor, platform) if is_cast else tensor
                address = address_of(used)  # `data_ptr` counts as a write, which discards the cast.
                state += address, used.storage_offset(), used.dtype, used.shape, used.stride()
        return state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_capture": None}


def _share_package(first: object, second: object) -> bool:
    """Returns whether the classes of two objects come from one top-level package."""
    return type(first).__module__.partition(".")[0] == type(second).__module__.partition(".")[0]


def _scalar_settings(owner: object) -> list[object]:
    return [type(owner), *[value for value in vars(owner).values() if isinstance(value, _SCALARS)]]


def _graph_argument(value: object, device: torch.device) -> object:
    """Returns an argument as a graph can take it. Only tensors, booleans and None can be."""
    if isinstance(value, Tensor):
        return value.to(device) if value.ndim == 0 else value  # A timestep, often on the host.
    require(isinstance(value, bool | None), "one of its arguments is not a tensor")
    return value
