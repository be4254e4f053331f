"""Gives back to other programs the memory of models that have been dropped or moved."""

import gc

from omni_core.api import Platform
from omni_core.api.graph_group import between_captures
from omni_core.weights.memory.free import release_unused
from omni_core.weights.memory.heap import trim


def reclaim(platform: Platform, also_frozen: bool = False) -> None:
    """Collects garbage, and empties the allocators' caches on the device and on the host.

    A server freezes its models for the collector, so one that is dropped needs `also_frozen`.
    """
    thaws = also_frozen and gc.get_freeze_count() > 0
    if thaws:
        gc.unfreeze()
    with between_captures():
        gc.collect()
        release_unused(platform)
    if thaws:
        gc.freeze()
    trim()
