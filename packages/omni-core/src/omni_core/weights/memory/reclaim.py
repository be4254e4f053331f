"""Gives back to other programs the memory of models that have been dropped or moved."""

import gc

from omni_core.api import Platform
from omni_core.api.graph_group import between_captures
from omni_core.weights.memory.free import release_unused
from omni_core.weights.memory.heap import trim


def reclaim(platform: Platform, also_frozen: bool = False) -> None:
    """Collects garbage, and empties the allocators' caches on the device and on the host.

    A server freezes its models for the collector, so one that is dropped needs `also_frozen`.
    Nothing is frozen again, since any model that is still in use could then never be collected.
    """
    if also_frozen:
        gc.unfreeze()
    with between_captures():
        gc.collect()
        release_unused(platform)
    trim()
