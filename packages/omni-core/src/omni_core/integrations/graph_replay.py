"""Replays a model's forward as a captured graph, for as long as nothing in the model changes."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Captured, Platform
from omni_core.config.settings import resolve
from omni_core.integrations.cast_weights import WATCHED, CastOnce, cast_once
from omni_core.integrations.fusions.base import UnfusableError, is_hooked, require, stock_name
from omni_core.integrations.patch import Patch, patch_of
from omni_core.kernels.limits import outline
from omni_core.kernels.selection import Route

_SCALARS = (bool, int, float, str, type(None))
_REPLAYED, _EAGER = Route("graph", "replayed", ()), Route("graph", "eager", ())


class GraphReplay(Patch):
    operator, quiet = "graph", True
    _captured: tuple[list[object], Captured, object] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not self._is_wanted(x):
            return self.stock(*args, **kwargs)
        platform = self.routing.selector(x).platform
        try:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            special = outline("graph", *tensors).features - {"autocast", "mixed_dtypes"}
            require(not special and not torch.is_grad_enabled(), "gradients or tracing are on")
            args = tuple(_on_device(value, x) for value in args)
            kwargs = {name: _on_device(value, x) for name, value in kwargs.items()}
            state = self._state(platform)
        except UnfusableError as reason:
            self._captured = None
            self.not_routed(str(reason))
            return self.stock(*args, **kwargs)
        kept = self._captured
        if kept is None or kept[0] != state:
            # Moving the weights away frees this storage, and should free the graphs too.
            storage = next(self.module.parameters()).untyped_storage()
            watch = weakref.ref(storage, lambda _: setattr(self, "_captured", None))
            kept = self._captured = state, Captured(self.stock, platform), watch
        captured = kept[1]
        replays = captured.replays
        watching = WATCHED.set(torch.is_autocast_cache_enabled())
        try:
            output = captured(*args, **kwargs)
        finally:
            WATCHED.reset(watching)
        if captured.failure:
            self.not_routed(f"its capture failed ({captured.failure})")
        else:
            self.count(_REPLAYED if captured.replays > replays else _EAGER)
        return output

    def _is_wanted(self, x: Tensor) -> bool:
        selector = self.routing.selector(x)
        if x.device.type != selector.backend.device_type:
            return False
        if self.routing.graph_capture is not None:
            return self.routing.graph_capture
        return resolve({}, selector.backend.defaults).graph_capture

    def _state(self, platform: Platform) -> list[object]:
        """All that a graph has built in: addresses, and the settings that Python read."""
        state: list[object] = [platform, self.routing, dict(getattr(self.module, "config", {}))]
        for module in self.module.modules():
            require(not module.training, "it is in training mode")
            if module is not self.module:
                require(stock_name(type(module)), f"it holds a {type(module).__name__}")
                require(not is_hooked(module), "one of its layers has a hook")
            parts = [module]
            if (processor := vars(module).get("processor")) is not None:
                require(stock_name(type(processor)), "it has a processor of its own")
                parts.append(processor)
            for part in parts:
                state.append(type(part))
                state += [value for value in vars(part).values() if isinstance(value, _SCALARS)]
            casts = isinstance(patch_of(module), CastOnce)
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    require(type(tensor) in (Tensor, nn.Parameter), "its weights are not plain")
                    read = cast_once(tensor, platform) if casts else tensor
                    # `data_ptr` would count as a write, and discard the cast.
                    address = torch._C._data_address(read)  # type: ignore[attr-defined]
                    state += address, read.storage_offset(), read.dtype, read.shape, read.stride()
        return state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_captured": None}


def _on_device(value: object, x: Tensor) -> object:
    if isinstance(value, Tensor):
        return value.to(x.device) if value.ndim == 0 else value  # A timestep, often on the host.
    require(isinstance(value, bool | None), "one of its arguments is not a tensor")
    return value
