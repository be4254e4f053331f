"""Casts a Linear layer's weights to the autocast dtype once, where torch would on every call.

LoRA tools write through `.data`, which no version counter sees. So the weight's storage is marked
copy-on-write: any write clears the mark, and costs nothing, since no copy shares the storage.
"""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import Platform
from omni_core.integrations.patch import Patch
from omni_core.kernels.limits import autocast_dtype
from omni_core.kernels.selection import Route

_KEEP_FREE = 0.25  # No copy is kept once less than this share of the device's memory is free.
_KEPT = Route("weight_cast", "cast once", ())

_casts: WeakKeyDictionary[torch.UntypedStorage, tuple[object, Tensor]] = WeakKeyDictionary()
_refused: WeakSet[torch.UntypedStorage] = WeakSet()

WATCHED: ContextVar[bool] = ContextVar("watched", default=False)
"""Graphs are captured with autocast's cache off, as they must not keep a cast. This says that the
capturer looks for changed casts before each replay."""


def _wants_cast(weight: Tensor) -> bool:
    return (
        autocast_dtype(weight) != weight.dtype
        and type(weight) is nn.Parameter
        and not torch.is_grad_enabled()
        and (torch.is_autocast_cache_enabled() or WATCHED.get())
    )


def cast_once(weight: Tensor, platform: Platform) -> Tensor:
    """The weight as autocast would cast it, or the weight itself if no copy can be kept."""
    if not _wants_cast(weight) or (storage := weight.untyped_storage()) in _refused:
        return weight
    dtype = autocast_dtype(weight)
    view = (dtype, weight.dtype, weight.shape, weight.stride(), weight.storage_offset())
    kept = _casts.get(storage)
    if kept and torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
        return kept[1] if kept[0] == view else weight
    if torch._C._len_torch_dispatch_stack():  # A tracer's tensors must not be kept.
        return weight
    _casts.pop(storage, None)
    free, total = platform.memory()
    with torch.inference_mode(False), torch.no_grad(), suppress(RuntimeError):
        if free - weight.nbytes >= _KEEP_FREE * total:
            # Whether it needs gradients steers torch's choice of product, even while they are off.
            cast = weight.to(dtype).requires_grad_(weight.requires_grad)
            torch._lazy_clone(weight)  # Raises for mapped files and shared memory.
            _casts[storage] = view, cast
            return cast
    _refused.add(storage)
    return weight


def held_bytes() -> int:
    return sum(cast.nbytes for _, cast in _casts.values())


class CastOnce(Patch):
    operator, quiet = "weight_cast", True

    def forward(self, input: Tensor) -> Any:
        weight, bias = self.module.weight, self.module.bias
        if _wants_cast(weight):
            platform = self.routing.selector(weight).platform
            weight = cast_once(weight, platform)
            bias = None if bias is None else cast_once(bias, platform)
            if weight is self.module.weight:
                self.not_routed("memory is short, or the weights are mapped from a file")
            else:
                self.count(_KEPT)
        return functional.linear(input, weight, bias)
