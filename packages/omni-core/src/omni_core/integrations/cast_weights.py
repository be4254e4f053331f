"""Casts a Linear layer's weights to the autocast dtype once, where torch would on every call.

LoRA tools write through `.data`, which no version counter sees. So the weight's storage is marked
copy-on-write: any write clears the mark, and costs nothing, since no copy shares the storage.
"""

from typing import Any
from weakref import WeakKeyDictionary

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


def cast_once(weight: Tensor, platform: Platform) -> Tensor:
    """The weight as autocast would cast it, or the weight itself if no copy can be kept."""
    dtype = autocast_dtype(weight)
    if dtype == weight.dtype or type(weight) is not nn.Parameter:
        return weight
    storage = weight.untyped_storage()
    view = (dtype, weight.dtype, weight.shape, weight.stride(), weight.storage_offset())
    kept = _casts.get(storage)
    if kept and torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
        return kept[1] if kept[0] == view else weight
    _casts.pop(storage, None)
    free, total = platform.memory()
    if free - weight.nbytes < _KEEP_FREE * total or torch._C._len_torch_dispatch_stack():
        return weight
    with torch.inference_mode(False), torch.no_grad():
        cast = weight.to(dtype).requires_grad_(weight.requires_grad)  # It steers torch's matmul.
        try:
            torch._lazy_clone(weight)
        except RuntimeError:  # Mapped files and shared memory cannot be marked.
            return weight
    _casts[storage] = view, cast
    return cast


def held_bytes() -> int:
    return sum(cast.nbytes for _, cast in _casts.values())


class CastOnce(Patch):
    operator, quiet = "weight_cast", True

    def forward(self, input: Tensor) -> Any:
        weight, bias = self.module.weight, self.module.bias
        if autocast_dtype(weight) != weight.dtype and not torch.is_grad_enabled():
            platform = self.routing.selector(weight).platform
            weight = cast_once(weight, platform)
            bias = None if bias is None else cast_once(bias, platform)
            if weight is self.module.weight:
                self.not_routed("memory is short, or the weights are mapped from a file")
            else:
                self.count(_KEPT)
        return functional.linear(input, weight, bias)
