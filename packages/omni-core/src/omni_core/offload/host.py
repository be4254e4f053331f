"""Where offloaded weights wait: in pinned memory for a device, or else in files."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.memory.free import HOST, free_on_host
from omni_core.memory.pages import is_mapped, zeros_on_disk
from omni_core.offload.group import is_separate
from omni_core.offload.weight import Weight

PINNED_SHARE = 0.75  # Of free host memory. Pinned pages cannot be reclaimed.
_SLAB = 2**30
_ALIGNMENT = 4096


def keep_on_host(weights: Sequence[Weight], platform: Platform, pin: bool) -> None:
    """What does not fit in host memory is read from its file each time."""
    loose = [weight for weight in weights if not weight.pinned]
    if is_separate(platform):
        # Those that are in memory already only change places.
        added = sum(w.parameter.nbytes for w in loose if not w.base.is_cpu or is_mapped(w.base))
        if added <= PINNED_SHARE * free_on_host():
            if pin:
                _pin(loose, platform)
            for weight in weights:
                weight.rest(weight.base.to(HOST))
            return
    # The checkpoint serves for the others.
    loose = [weight for weight in loose if not weight.base.is_cpu or not is_mapped(weight.base)]
    space = zeros_on_disk(sum(map(_padded, loose)), torch.uint8) if loose else torch.empty(0)
    for weight in loose:
        space = _move(weight, space)
    for weight in weights:
        weight.rest()
        weight.release()


def _pin(weights: Sequence[Weight], platform: Platform) -> None:
    """In slabs, since torch rounds each pinned allocation up to a power of two."""
    remaining, space = sum(map(_padded, weights)), torch.empty(0)
    for weight in weights:
        if len(space) < _padded(weight):
            size = 1 << (max(_padded(weight), min(remaining // 2, _SLAB)) - 1).bit_length()
            space = platform.pin(torch.empty(size, dtype=torch.uint8, device=HOST))
        remaining -= _padded(weight)
        space, weight.pinned = _move(weight, space), True


def _move(weight: Weight, space: Tensor) -> Tensor:
    """Copies the base to the start of the space, and returns the rest of it."""
    layout = torch.empty_like(weight.base, device="meta")
    flat = space[: weight.parameter.nbytes].view(weight.parameter.dtype)
    moved = flat.as_strided(layout.shape, layout.stride()).copy_(weight.base)
    weight.release()
    weight.rest(moved)
    weight.from_file = False
    weight.release()
    return space[_padded(weight) :]


def _padded(weight: Weight) -> int:
    return weight.parameter.nbytes + -weight.parameter.nbytes % _ALIGNMENT
