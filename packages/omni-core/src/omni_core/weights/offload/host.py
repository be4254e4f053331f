"""Where offloaded weights wait: in pinned memory for a device, or else in files."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.weights.memory.free import HOST, free_on_host
from omni_core.weights.memory.pages import is_mapped, zeros_on_disk
from omni_core.weights.offload.group import is_separate
from omni_core.weights.offload.weight import Weight

PINNED_SHARE = 0.75  # Of free host memory. Pinned pages cannot be reclaimed.
_SLAB = 2**30
_ALIGNMENT = 4096


def keep_on_host(weights: Sequence[Weight], platform: Platform, pin: bool) -> None:
    """What does not fit in host memory is read from its file each time."""
    loose = [weight for weight in weights if not weight.pinned]
    if is_separate(platform):
        # Those that are in memory already only change places.
        added = sum(w.parameter.nbytes for w in loose if not w.base.is_cpu or is_mapped(w.base))
        if added <= PINNED_SHARE * (free := free_on_host()):
            if not pin:
                for weight in weights:
                    weight.rest(weight.base.to(HOST))
                return
            spaces = _in_memory(_sizes(loose), free, platform)
            for weight, space in zip(loose, spaces, strict=False):
                _move(weight, space)
                weight.pinned = True
    keep_in_files(weights)


def keep_in_files(weights: Sequence[Weight]) -> None:
    """In the checkpoint where that serves, and else in a temporary file."""
    loose = [w for w in weights if not w.pinned and not (w.base.is_cpu and is_mapped(w.base))]
    for weight, space in zip(loose, _on_disk(_sizes(loose)), strict=True):
        _move(weight, space)
    for weight in weights:
        weight.rest()
        weight.release()


def host_spaces(sizes: list[int], platform: Platform, pin: bool) -> Iterator[tuple[Tensor, bool]]:
    """So many bytes each, and whether they are pinned. In a file if memory is short."""
    pin, given = pin and is_separate(platform), 0
    if sum(sizes) <= PINNED_SHARE * (free := free_on_host()):
        for space in _in_memory(sizes, free, platform if pin else None):
            given += 1
            yield space, pin
    yield from ((space, False) for space in _on_disk(sizes[given:]))


def _in_memory(sizes: list[int], free: int, pinner: Platform | None) -> Iterator[Tensor]:
    """In slabs, since torch rounds each pinned allocation up to a power of two. It ends early if
    memory runs short, since the machine's other ranks saw the same free bytes."""
    remaining, space = sum(map(_padded, sizes)), torch.empty(0)
    for size in sizes:
        if len(space) < _padded(size):
            if free_on_host() < (1 - PINNED_SHARE) * free:
                return
            slab = 1 << (max(_padded(size), min(remaining // 2, _SLAB)) - 1).bit_length()
            space = torch.empty(slab, dtype=torch.uint8, device=HOST)
            space = pinner.pin(space) if pinner else space
        yield space[:size]
        remaining, space = remaining - _padded(size), space[_padded(size) :]


def _on_disk(sizes: list[int]) -> Iterator[Tensor]:
    space = zeros_on_disk(sum(map(_padded, sizes)), torch.uint8) if sizes else torch.empty(0)
    for size in sizes:
        yield space[:size]
        space = space[_padded(size) :]


def _move(weight: Weight, space: Tensor) -> None:
    layout = torch.empty_like(weight.base, device="meta")
    flat = space.view(weight.parameter.dtype)
    moved = flat.as_strided(layout.shape, layout.stride()).copy_(weight.base)
    weight.release()
    weight.rest(moved)
    weight.from_file = False
    weight.release()


def _sizes(weights: Sequence[Weight]) -> list[int]:
    return [weight.parameter.nbytes for weight in weights]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
