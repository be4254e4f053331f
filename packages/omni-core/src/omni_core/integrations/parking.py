"""Moves every tensor that an object holds on a device to the host, and later back again.

Whole storages move, and each tensor keeps its identity, layout and write count. So tied and joined
weights, repacked matrices, fused LoRAs, offload's records and any hooks need no code of their own.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from logging import Logger
from threading import Thread
from types import FrameType, FunctionType, ModuleType

import torch
from torch import Tensor

from omni_core.api import Cores, GraphGroup, Kernel, OmniError, Platform
from omni_core.api.graph_group import between_captures
from omni_core.config.values import format_bytes
from omni_core.internals.torch_tensors import is_wrapper, tensors_behind
from omni_core.kernels.selection import Choice, Selector
from omni_core.weights.memory.free import HOST, free_on_host

# What lies behind these belongs to the whole process, such as a kernel's scratch memory. Another
# stage's graphs may be using it.
_NOT_FOLLOWED = (
    *(type, ModuleType, FunctionType, FrameType, Thread, Logger, *weakref.ProxyTypes),
    *(Platform, Selector, Choice, Kernel, Cores),
)
_HOST_HEADROOM = 1.1


@dataclass
class _Storage:
    """One allocation of the device, with every tensor that views it."""

    tensors: list[Tensor]
    original: "weakref.ref[torch.UntypedStorage]"
    """It stays alive if something that was not found holds it too."""
    nbytes: int


class ParkedTensors:
    """ParkedTensors wait on the host, and still belong to the models that they came from."""

    def __init__(self, owner: object, platform: Platform) -> None:
        """Moves the device tensors that `owner` holds. Nothing may use them meanwhile.

        Raises:
            OmniError: The host has no room for them, or a captured graph still reads them.
        """
        self._device = platform.device()
        self._storages: list[_Storage] = []
        if platform.device_type == "cpu":
            return
        self._storages = _storages_of(_tensors_on(platform.device_type, owner))
        needed = sum(storage.nbytes for storage in self._storages)
        free = free_on_host()
        if needed * _HOST_HEADROOM > free:
            raise OmniError(
                f"its weights take {format_bytes(needed)}, and the host has "
                f"{format_bytes(free)} free"
            )
        with between_captures():
            platform.synchronize()  # Offload's stream may still be fetching a block.
        for storage in self._storages:
            _rebind(storage.tensors, _copy_of(storage, HOST))
        if any(isinstance(each, GraphGroup) and each.has_graphs for each in _held_by(owner)):
            raise OmniError("it has captured graphs that need its weights to stay in place")

    def restore(self) -> None:
        """Moves them back. If the device has no room for them all, they all stay on the host."""
        memories = [
            storage.original() or _copy_of(storage, self._device) for storage in self._storages
        ]
        for storage, memory in zip(self._storages, memories, strict=True):
            _rebind(storage.tensors, memory)
        self._storages = []


def _held_by(owner: object) -> Iterator[object]:
    """Yields each object that `owner` refers to, directly or through others."""
    seen = {id(owner): owner}
    pending = [owner]
    while pending:
        holder = pending.pop()
        yield holder
        held = gc.get_referents(holder)
        if isinstance(holder, Tensor):  # The collector is not told all that a tensor holds.
            held += [vars(holder), *tensors_behind(holder)]
        for each in held:
            if id(each) not in seen and not issubclass(type(each), _NOT_FOLLOWED):
                seen[id(each)] = each
                pending.append(each)


def _tensors_on(device_type: str, owner: object) -> Iterator[Tensor]:
    for each in _held_by(owner):
        # A wrapper, such as a DTensor, has no memory. The tensors inside it are found too.
        if isinstance(each, Tensor) and each.device.type == device_type and not is_wrapper(each):
            yield each


def _storages_of(tensors: Iterable[Tensor]) -> list[_Storage]:
    storages: dict[torch.UntypedStorage, _Storage] = {}
    for tensor in tensors:
        memory = tensor.untyped_storage()
        if memory.nbytes():  # FSDP keeps tensors whose memory it has given back.
            empty = _Storage([], weakref.ref(memory), memory.nbytes())
            storages.setdefault(memory, empty).tensors.append(tensor)
    return list(storages.values())


def _copy_of(storage: _Storage, device: torch.device) -> torch.UntypedStorage:
    first = storage.tensors[0]
    with torch.inference_mode(False), torch.no_grad():
        whole = torch.empty(0, dtype=torch.uint8, device=first.device)
        whole.set_(first.untyped_storage(), 0, (storage.nbytes,), (1,))
        return whole.to(device, copy=True).untyped_storage()


def _rebind(tensors: Iterable[Tensor], memory: torch.UntypedStorage) -> None:
    """Makes the tensors view this memory, as they viewed the old."""
    for tensor in tensors:
        # A tensor can take only the data of one that was made in the same mode.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            view = torch.empty(0, dtype=tensor.dtype, device=memory.device)
            view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
            tensor.data = view.conj() if tensor.is_conj() else view
