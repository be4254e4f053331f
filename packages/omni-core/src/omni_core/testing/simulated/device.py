"""The handle with which a test uses the simulated device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from omni_core.api import Platform
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.selection import Selector
from omni_core.testing.simulated.arithmetic import arithmetic
from omni_core.testing.simulated.backend import (
    BACKEND,
    REFERENCE_BACKEND,
    discoverable,
    install_device,
    variable_set,
)
from omni_core.testing.simulated.counts import DeviceCounts, active_counts
from omni_core.testing.simulated.memory import DEVICE_TYPE, memory

_PLATFORM_VARIABLE = "OMNI_PLATFORM"


class SimulatedDevice:
    """A SimulatedDevice controls and observes this process's one simulated accelerator.

    Making one changes torch for the rest of the process.
    """

    def __init__(self) -> None:
        install_device()
        self.device = torch.device(DEVICE_TYPE, 0)
        self._backend_name = BACKEND.name

    @property
    def capacity(self) -> int:
        """Its bytes of memory, 2 GiB unless set. Going past them raises `OutOfMemoryError`.

        A worker process has a device of its own, whose capacity is OMNI_SIMULATED_CAPACITY.
        """
        return memory.capacity

    @capacity.setter
    def capacity(self, size: int) -> None:
        memory.capacity = int(size)

    @property
    def used(self) -> int:
        """The bytes that live tensors and graphs hold."""
        return memory.used

    @property
    def selector(self) -> Selector:
        """The kernel selector that omni uses, inside `as_platform`."""
        return open_platform(self._backend_name)

    @property
    def platform(self) -> Platform:
        """The platform that omni uses, inside `as_platform`."""
        return self.selector.platform

    @contextmanager
    def as_platform(self) -> Iterator[None]:
        """Makes "simulated" the platform of this process and its workers, unless one is named.

        Each block opens the backend anew, so its kernels are checked on first use again. The
        capacity is put back at the end.
        """
        capacity = memory.capacity
        try:
            with discoverable(), self._choosing(BACKEND.name):
                yield
        finally:
            memory.capacity = capacity

    def reference_only(self) -> AbstractContextManager[None]:
        """Inside `as_platform`, chooses "simulated-reference", which has no kernels of its own."""
        return self._choosing(REFERENCE_BACKEND.name)

    @contextmanager
    def counting(self) -> Iterator[DeviceCounts]:
        """Counts what every thread asks of the device until the block ends. Blocks may nest."""
        counts = DeviceCounts(peak=memory.used)
        active_counts.append(counts)
        try:
            yield counts
        finally:
            active_counts[:] = [other for other in active_counts if other is not counts]

    @contextmanager
    def hollow(self) -> Iterator[None]:
        """Skips the arithmetic of products, convolutions and attention, which give a constant.

        Shapes, counts and memory stay true, so a model of real size can be measured quickly.
        """
        was_hollow, arithmetic.is_hollow = arithmetic.is_hollow, True
        try:
            yield
        finally:
            arithmetic.is_hollow = was_hollow

    @contextmanager
    def _choosing(self, name: str) -> Iterator[None]:
        earlier, self._backend_name = self._backend_name, name
        try:
            with variable_set(_PLATFORM_VARIABLE, name):
                yield
        finally:
            self._backend_name = earlier
