"""Reads and changes the private state of a tensor."""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

__all__ = [
    "address_of",
    "is_unwritten",
    "mark_unwritten",
    "suggest_memory_format",
    "under_dispatch_mode",
    "write_count",
]


def write_count(tensor: Tensor) -> int:
    """Returns how often the tensor was changed in place, other than through `.data`.

    An inference tensor keeps no count, and gives 0.
    """
    return 0 if tensor.is_inference() else tensor._version


def mark_unwritten(tensor: Tensor) -> None:
    """Marks the tensor's storage, so that `is_unwritten` sees any write, even one through `.data`.

    The mark is torch's copy-on-write. A write clears it and costs nothing, since no copy shares
    the storage. Raises RuntimeError for mapped files and shared memory.
    """
    torch._lazy_clone(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Returns whether the tensor's storage still has the mark of `mark_unwritten`."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined, no-any-return]


def address_of(tensor: Tensor) -> int:
    """Returns the address of the tensor's storage. Unlike `data_ptr`, it counts as no write."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined, no-any-return]


def under_dispatch_mode() -> bool:
    """Returns whether a `TorchDispatchMode`, such as a tracer's, sees the operations on tensors."""
    return bool(torch._C._len_torch_dispatch_stack())
