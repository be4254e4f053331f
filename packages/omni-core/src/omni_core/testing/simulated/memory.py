"""The simulated device's memory: host memory under another label, with a capacity."""

import os
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from omni_core.internals.python_device import bind_memory, unbound_tensor
from omni_core.testing.simulated.counts import active_counts, calling_line

DEVICE_TYPE = "sim"
HOST = torch.device("cpu")
CAPACITY_VARIABLE = "OMNI_SIMULATED_CAPACITY"
DEFAULT_CAPACITY = 2 * 2**30

allocation_numbers = count()


@dataclass
class DeviceMemory:
    """DeviceMemory says how many bytes the device has, and how many are in use."""

    capacity: int
    used: int = 0


memory = DeviceMemory(int(os.environ.get(CAPACITY_VARIABLE, DEFAULT_CAPACITY)))


class Reservation:
    """A Reservation holds some of the device's capacity for as long as it lives."""

    size = 0
    _memory = memory  # The module's names may be gone when the last ones are collected.

    def __init__(self, size: int) -> None:
        if size and memory.used + size > memory.capacity:
            raise torch.OutOfMemoryError(
                f"The simulated device is out of memory. Tried to allocate {size} bytes at "
                f"{calling_line()}, with {memory.used} of {memory.capacity} in use."
            )
        self.size = size
        memory.used += size
        for counts in active_counts:
            counts.peak = max(counts.peak, memory.used)

    def __del__(self) -> None:
        self._memory.used -= self.size


class DeviceAllocation(Reservation):
    """A DeviceAllocation owns the host memory behind one device storage."""

    def __init__(self, host: Tensor) -> None:
        super().__init__(host.untyped_storage().nbytes())
        self.host = host
        self.number = next(allocation_numbers)


def is_on_device(value: object) -> bool:
    """Returns whether a value is a tensor on the simulated device."""
    return isinstance(value, Tensor) and not value.is_cpu and value.device.type == DEVICE_TYPE


def adopt(host: Tensor) -> Tensor:
    """Returns a device tensor that takes over a host tensor's memory."""
    return rebind(unbound_tensor(host.dtype), host)


def rebind(tensor: Tensor, host: Tensor) -> Tensor:
    """Gives a device tensor the memory and layout of a host tensor."""
    allocation = DeviceAllocation(host)
    bind_memory(tensor, host, tensor.device).allocation = allocation
    return tensor


def allocation_of(tensor: Tensor) -> DeviceAllocation | None:
    """Returns what owns a device tensor's memory. An empty tensor may have none."""
    return getattr(tensor.untyped_storage(), "allocation", None)


def host_alias(tensor: Tensor) -> Tensor:
    """Returns a host tensor over the same memory as a device tensor."""
    allocation = allocation_of(tensor)
    if allocation is None:
        if tensor.numel():
            raise RuntimeError("The simulated device did not allocate this tensor's storage.")
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
    host = allocation.host
    if host.dtype == tensor.dtype and not host.is_complex():
        return host.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    alias = torch.empty(0, dtype=tensor.dtype, device=HOST)
    alias.set_(host.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


def mark_pinned(host: Tensor) -> Tensor:
    """Has a host tensor, and every view of its memory, count as pinned."""
    storage: Any = host.untyped_storage()
    storage.is_page_locked = True
    return host


def is_pinned(host: Tensor, device: object = None) -> bool:
    """Returns whether the device can copy to and from a host tensor without blocking."""
    return hasattr(host.untyped_storage(), "is_page_locked")
