"""Weights that come to the device together: a block's, or a whole component's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Platform
from omni_core.weights.memory.free import HOST
from omni_core.weights.memory.pages import read_ahead
from omni_core.weights.offload.weight import Weight


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """A parameter cannot take a tensor that was made in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Group:
    def __init__(self, weights: Sequence[Weight], platform: Platform) -> None:
        self.weights, self.platform, self.device = weights, platform, platform.device()
        self.loaded = False
        self.loads = 0
        self._coming: tuple[list[Tensor], Any] | None = None
        for weight in weights:
            weight.group = self

    def prefetch(self, stream: AbstractContextManager[Any] | None) -> None:
        if self._coming or self.loaded:
            return
        for weight in self.weights:
            if not weight.pinned and weight.base.is_cpu:
                read_ahead(weight.base)
        # A copy from memory that is not pinned would hold up the block that is about to run.
        if stream is None or not all(weight.pinned for weight in self.weights):
            return
        with ordinary_tensors():
            copies = [
                torch.empty_like(weight.base, dtype=weight.parameter.dtype, device=self.device)
                for weight in self.weights
            ]

            def fetch() -> None:
                for copy, weight in zip(copies, self.weights, strict=True):
                    copy.copy_(weight.base, non_blocking=True)

            self._coming = copies, self._on_stream(stream, fetch)

    def _on_stream(self, stream: AbstractContextManager[Any], fetch: Callable[[], None]) -> Any:
        """Returns the event of its end."""
        # The buffers belong to the compute stream, and earlier blocks may still be using them.
        vacated = self.platform.event()
        with stream:
            vacated.wait()
            try:
                fetch()
                return self.platform.event()
            except BaseException:
                self.platform.synchronize()
                raise

    def load(self) -> None:
        copies = self._arrivals()
        try:
            with ordinary_tensors():
                for index, weight in enumerate(self.weights):
                    weight.show(
                        weight.edited(copies[index]) if copies else weight.made_on(self.device)
                    )
        except BaseException:
            self.evict()
            raise
        self.loaded, self.loads = True, self.loads + 1

    def evict(self) -> None:
        was_loaded, self.loaded = self.loaded, False
        self._arrivals()
        with ordinary_tensors():
            for weight in self.weights:
                if was_loaded:
                    weight.keep_writes()
                weight.rest()
                weight.release()
        torch.clear_autocast_cache()  # It would keep a cast copy of every block.

    def _arrivals(self) -> list[Tensor]:
        """Even unwanted copies must finish before their memory is used again."""
        if self._coming is None:
            return []
        copies, arrived = self._coming
        arrived.wait()
        self._coming = None
        return copies


def is_separate(platform: Platform) -> bool:
    """Whether the device has memory of its own."""
    return platform.device() != HOST
