"""Moves weights to the device, and off it, in groups."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.weights.memory.free import HOST
from omni_core.weights.memory.pages import read_ahead
from omni_core.weights.offload.staging import StagingRing
from omni_core.weights.offload.weight import Weight, ordinary_tensors


class WeightGroup:
    """A WeightGroup is the weights that load together: a block's, or a whole component's."""

    def __init__(self, weights: Sequence[Weight], platform: Platform) -> None:
        self.weights = weights
        self.platform = platform
        self.device = platform.device()
        self.loaded = False
        self.loads = 0
        self.ring: StagingRing | None = None
        """What it is prefetched through, if it is not pinned itself."""
        self._prefetched: tuple[list[Tensor], Any] | None = None
        """The copies that are on their way, and the event that marks their arrival."""
        for weight in weights:
            weight.group = self

    @property
    def is_pinned(self) -> bool:
        """Whether the device can copy all of it from where it waits, without blocking."""
        return all(weight.pinned for weight in self.weights)

    @property
    def transfer_sizes(self) -> list[int]:
        """The bytes of each tensor that goes from the host to the device."""
        return [weight.parameter.nbytes for weight in self.weights]

    def read_ahead(self) -> None:
        """Starts to read those of its weights that wait in a file."""
        for weight in self.weights:
            if not weight.pinned and weight.base.is_cpu:
                read_ahead(weight.base)

    def prefetch(self, stream: AbstractContextManager[Any] | None) -> None:
        """Starts to read the weights from their file, or to copy them on the stream."""
        if self._prefetched or self.loaded:
            return
        self.read_ahead()
        # A copy from memory that is not pinned would hold up the block that is about to run.
        if stream is None or not (self.is_pinned or self.ring):
            return
        with ordinary_tensors():
            copies = [
                torch.empty_like(weight.base, dtype=weight.parameter.dtype, device=self.device)
                for weight in self.weights
            ]
            sources = [weight.base for weight in self.weights]
            if self.ring:
                sources = self.ring.stage(sources, [copy.dtype for copy in copies])

            def fetch() -> None:
                for copy, source in zip(copies, sources, strict=True):
                    copy.copy_(source, non_blocking=True)

            self._prefetched = copies, self._queue_on(stream, fetch)

    def load(self) -> None:
        """Puts the values that the model computes with in the parameters, on the device."""
        copies = self._take_prefetched()
        try:
            with ordinary_tensors():
                for index, weight in enumerate(self.weights):
                    if copies:
                        weight.assign(weight.edited(copies[index]))
                    else:
                        weight.assign(weight.values_on(self.device))
        except BaseException:
            self.evict()
            raise
        self.loaded = True
        self.loads += 1

    def evict(self) -> None:
        """Drops the device's copies, whether they were loaded or only prefetched."""
        was_loaded = self.loaded
        self.loaded = False
        self._take_prefetched()  # Even unwanted copies must end before their memory is reused.
        with ordinary_tensors():
            for weight in self.weights:
                if was_loaded:
                    weight.keep_writes()
                weight.rest()
                weight.release()
        torch.clear_autocast_cache()  # It would keep a cast copy of every block.

    def _queue_on(self, stream: AbstractContextManager[Any], fetch: Callable[[], None]) -> Any:
        """Queues `fetch` on the stream, and returns the event that marks its end."""
        # The buffers belong to the compute stream, and earlier blocks may still be using them.
        buffers_are_free = self.platform.event()
        with stream:
            buffers_are_free.wait()
            try:
                fetch()
                arrival = self.platform.event()
                if self.ring:
                    self.ring.keep_until(arrival)
            except BaseException:
                self.platform.synchronize()
                raise
        return arrival

    def _take_prefetched(self) -> list[Tensor]:
        """Waits for the prefetched copies and returns them, or nothing if there are none."""
        if self._prefetched is None:
            return []
        copies, arrival = self._prefetched
        arrival.wait()
        self._prefetched = None
        return copies


def has_device_memory(platform: Platform) -> bool:
    """Returns whether the device has memory of its own, apart from the host's."""
    # The type comes first, since torch cannot name a device whose plugin is not installed.
    return platform.device_type != "cpu" or platform.device() != HOST
