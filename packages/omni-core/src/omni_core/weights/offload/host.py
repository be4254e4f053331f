"""Finds offloaded weights a place to wait: pinned memory for a device, or else files."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.config.values import format_bytes
from omni_core.weights.memory.free import HOST, free_on_host
from omni_core.weights.memory.pages import is_mapped, zeros_on_disk
from omni_core.weights.offload.group import WeightGroup, has_device_memory
from omni_core.weights.offload.staging import SLOTS, StagingRing, slot_bytes
from omni_core.weights.offload.weight import Weight

log = logging.getLogger("omni_core")

PINNED_SHARE = 0.75  # Of free host memory. Pinned pages cannot be reclaimed.
_MAX_SLAB_BYTES = 2**30
_ALIGNMENT = 4096


def keep_on_host(weights: Sequence[Weight], platform: Platform, pin: bool) -> None:
    """Moves weights to host memory. What does not fit there is read from a file each time."""
    if has_device_memory(platform):
        unpinned = [weight for weight in weights if not weight.pinned]
        # Only weights that come from the device or from a file take more host memory.
        arriving = [weight for weight in unpinned if not weight.base.is_cpu or _is_in_file(weight)]
        free_bytes = free_on_host()
        if sum(_sizes(arriving)) <= PINNED_SHARE * free_bytes:
            if not pin:
                for weight in weights:
                    weight.rest(weight.base.to(HOST))
                return
            buffers = _memory_buffers(_sizes(unpinned), free_bytes, pin_for=platform)
            for weight, buffer in zip(unpinned, buffers, strict=False):
                _move(weight, buffer)
                weight.pinned = True
    keep_in_files(weights)


def add_staging_ring(groups: Sequence[WeightGroup], platform: Platform) -> None:
    """Gives one ring to all the groups that could not be pinned, and says that this happened."""
    unpinned = [group for group in groups if not group.is_pinned]
    if not unpinned:
        return
    sizes = [max(slot_bytes(group.transfer_sizes) for group in unpinned)] * SLOTS
    free_bytes = free_on_host()
    buffers = []
    if sum(sizes) <= PINNED_SHARE * free_bytes:
        buffers = list(_memory_buffers(sizes, free_bytes, pin_for=platform))
    outcome = "Nothing is prefetched, so the device will wait for each block."
    if buffers:
        ring = StagingRing(buffers)
        for group in unpinned:
            group.ring = ring
        outcome = "They are prefetched through a pinned staging ring, which is slower."
    warn_if_unpinned(unpinned, outcome)


def warn_if_unpinned(groups: Sequence[WeightGroup], outcome: str) -> None:
    """Tells the user about weights that were to be pinned and are not, and what follows."""
    unpinned_bytes = sum(sum(group.transfer_sizes) for group in groups if not group.is_pinned)
    if unpinned_bytes:
        log.warning(
            "The host has too little free memory to pin %s of offloaded weights, so they are read "
            "from files. %s Free some host memory, or quantize the model.",
            format_bytes(unpinned_bytes),
            outcome,
        )


def keep_in_files(weights: Sequence[Weight]) -> None:
    """Backs unpinned weights by a file: the checkpoint's if it has them, else a temporary one."""
    unsaved = [weight for weight in weights if not weight.pinned and not _is_in_file(weight)]
    for weight, buffer in zip(unsaved, file_buffers(_sizes(unsaved)), strict=True):
        _move(weight, buffer)
    for weight in weights:
        weight.rest()
        weight.release()


def host_buffers(sizes: list[int], platform: Platform, pin: bool) -> Iterator[tuple[Tensor, bool]]:
    """Yields a buffer of each size, and whether it is pinned. Short of memory, it is in a file."""
    pin = pin and has_device_memory(platform)
    in_memory = 0
    free_bytes = free_on_host()
    if sum(sizes) <= PINNED_SHARE * free_bytes:
        for buffer in _memory_buffers(sizes, free_bytes, pin_for=platform if pin else None):
            in_memory += 1
            yield buffer, pin
    for buffer in file_buffers(sizes[in_memory:]):
        yield buffer, False


def round_up(size: int, multiple: int) -> int:
    """Returns the first multiple that is at least `size`."""
    return size + -size % multiple


def _memory_buffers(
    sizes: list[int], free_bytes: int, pin_for: Platform | None
) -> Iterator[Tensor]:
    """Cuts buffers from slabs, since torch rounds each pinned allocation up to a power of two.

    It ends early if memory runs short, since the machine's other ranks saw the same free bytes.
    """
    remaining = sum(map(_padded, sizes))
    slab = torch.empty(0)
    for size in sizes:
        if len(slab) < max(_padded(size), 1):  # Even an empty buffer must lie in a slab.
            if free_on_host() < (1 - PINNED_SHARE) * free_bytes:
                return
            at_least = max(_padded(size), min(remaining // 2, _MAX_SLAB_BYTES))
            power_of_two = 1 << (at_least - 1).bit_length()
            slab = torch.empty(power_of_two, dtype=torch.uint8, device=HOST)
            if pin_for is not None:
                slab = pin_for.pin(slab)
        yield slab[:size]
        slab = slab[_padded(size) :]
        remaining -= _padded(size)


def file_buffers(sizes: list[int]) -> Iterator[Tensor]:
    """Yields a buffer of each size. They all lie in one temporary file."""
    if not sizes:
        return
    mapped = zeros_on_disk(sum(map(_padded, sizes)), torch.uint8)
    for size in sizes:
        yield mapped[:size]
        mapped = mapped[_padded(size) :]


def _move(weight: Weight, buffer: Tensor) -> None:
    """Copies a weight's base into the buffer, in the model's dtype, and makes that the base."""
    layout = torch.empty_like(weight.base, device="meta")
    flat = buffer.view(weight.parameter.dtype)
    moved = flat.as_strided(layout.shape, layout.stride()).copy_(weight.base)
    weight.release()  # The old base's pages.
    weight.rest(moved)
    weight.from_file = False
    weight.release()  # The new base's, if the buffer is in a file.


def _is_in_file(weight: Weight) -> bool:
    return weight.base.is_cpu and is_mapped(weight.base)


def _sizes(weights: Sequence[Weight]) -> list[int]:
    return [weight.parameter.nbytes for weight in weights]


def _padded(size: int) -> int:
    return round_up(size, _ALIGNMENT)
