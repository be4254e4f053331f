"""Reads and changes the private state of a tensor."""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

__all__ = [
    "address_of",
    "is_unwritten",
    "is_wrapper",
    "mark_unwritten",
    "suggest_memory_format",
    "tensors_behind",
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


def tensors_behind(tensor: Tensor) -> list[Tensor]:
    """Returns the tensors that this one keeps alive: a view's base, and what a wrapper holds."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    inner = [getattr(tensor, name) for name in flatten()[0]] if flatten else []
    return [each for each in (tensor._base, *inner) if isinstance(each, Tensor)]


def is_wrapper(tensor: Tensor) -> bool:
    """Returns whether the tensor's class runs its operators itself, on tensors that it holds."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def under_dispatch_mode() -> bool:
    """Returns whether a `TorchDispatchMode`, such as a tracer's, sees the operations on tensors."""
    return bool(torch._C._len_torch_dispatch_stack())
