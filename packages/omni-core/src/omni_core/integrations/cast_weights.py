"""Casts a Linear layer's weights to the autocast dtype once, where torch would on every call.

LoRA tools write through `.data`, which no version counter sees. So the weight's storage is marked
instead, in a way that any write clears.
"""

from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from omni_core.api import Platform
from omni_core.internals.torch_tensors import is_unwritten, mark_unwritten, under_dispatch_mode
from omni_core.kernels.limits import autocast_dtype

_MIN_FREE_SHARE = 0.25  # No copy is kept that would leave less of the device's memory free.

CAPTURER_CHECKS_CASTS: ContextVar[bool] = ContextVar("capturer_checks_casts", default=False)
"""Set by `GraphReplay`, whose graphs may use kept casts, since it checks them before each replay.

Graphs are captured with autocast's cache off. Without this, that also turns our casts off, since
any other graph would go on reading a cast after its weight had changed.
"""


class _Cast(NamedTuple):
    key: object
    """The dtype that was cast to, with the dtype and layout in which the storage was read."""
    tensor: Tensor


_casts: WeakKeyDictionary[torch.UntypedStorage, _Cast] = WeakKeyDictionary()
_uncacheable: WeakSet[torch.UntypedStorage] = WeakSet()
"""The storages whose cast could not be kept, for lack of memory or of a mark. None is retried."""


def wants_cast(weight: Tensor) -> bool:
    """Returns whether autocast would cast the weight now, and a kept copy may stand in."""
    return (
        autocast_dtype(weight) != weight.dtype
        and type(weight) is nn.Parameter
        and not torch.is_grad_enabled()
        and (torch.is_autocast_cache_enabled() or CAPTURER_CHECKS_CASTS.get())
    )


def cast_once(weight: Tensor, platform: Platform) -> Tensor:
    """Returns the weight as autocast would cast it, or the weight itself if no copy can be kept."""
    if not wants_cast(weight):
        return weight
    storage = weight.untyped_storage()
    if storage in _uncacheable:
        return weight
    dtype = autocast_dtype(weight)
    key = (dtype, weight.dtype, weight.shape, weight.stride(), weight.storage_offset())
    cached = _casts.get(storage)
    if cached is not None and is_unwritten(weight):
        return cached.tensor if cached.key == key else weight
    if under_dispatch_mode():  # A tracer's tensors must not be kept.
        return weight

    _casts.pop(storage, None)
    free, total = platform.memory()
    if free - weight.nbytes >= _MIN_FREE_SHARE * total:
        with torch.inference_mode(False), torch.no_grad(), suppress(RuntimeError):
            # Whether it needs gradients steers torch's choice of product, even while they are off.
            cast = weight.to(dtype).requires_grad_(weight.requires_grad)
            mark_unwritten(weight)  # Raises for mapped files and shared memory.
            _casts[storage] = _Cast(key, cast)
            return cast
    _uncacheable.add(storage)
    return weight


def cast_weight_bytes() -> int:
    """Returns the size of all the cast copies that this process keeps."""
    return sum(cast.tensor.nbytes for cast in _casts.values())
