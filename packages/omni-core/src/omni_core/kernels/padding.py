"""Reads key padding on the host, where segments are cut, once for each step of a model.

Each reading waits for the device, and every layer of a model has the same padding.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omni_core.internals.torch_tensors import write_count


class PaddingOrigin(NamedTuple):
    """A PaddingOrigin says where an attention call's padding came from."""

    layer: object
    """What stands for the calling layer. When a layer calls again, a new step has begun."""
    source: Tensor | None = None
    """The mask from which each layer builds the same padding anew. The model never writes it."""


class _Reading(NamedTuple):
    key: object
    keep: Tensor
    layers: set[int]
    """The ids of the layers that have used it."""


_readings: WeakKeyDictionary[torch.UntypedStorage, _Reading] = WeakKeyDictionary()


def padding_on_host(keep: Tensor, origin: PaddingOrigin | None) -> Tensor:
    """Returns a copy of the padding on the host, which another layer may have made in this step.

    Nothing is kept from one step to the next, since a write through `.data` or by a graph's replay
    cannot be seen.
    """
    if keep.is_cpu or origin is None:
        return keep.cpu()
    if origin.source is None and keep.is_inference():  # It does not count its writes.
        return keep.cpu()
    source = keep if origin.source is None else origin.source
    storage = source.untyped_storage()
    key = (keep.shape, source.shape, source.stride(), source.storage_offset(), write_count(source))
    reading = _readings.get(storage)
    if reading is None or reading.key != key or id(origin.layer) in reading.layers:
        reading = _readings[storage] = _Reading(key, keep.cpu(), set())
    reading.layers.add(id(origin.layer))
    return reading.keep
