"""Graphs that record the device's work with its tensors, and replay it without its Python."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from omni_core.internals.python_device import below_autograd, without_function_modes
from omni_core.internals.torch_pytree import tree_leaves
from omni_core.testing.simulated.counts import (
    DeviceCounts,
    active_counts,
    calling_line,
    count_launch,
)
from omni_core.testing.simulated.memory import (
    DeviceAllocation,
    Reservation,
    allocation_numbers,
    allocation_of,
    memory,
)


class _ThisThread(threading.local):
    capturing: "SimulatedGraph | None" = None


this_thread = _ThisThread()


class _MemoryPool:
    """A _MemoryPool holds the scratch memory of some graphs: as much as the largest needs."""

    def __init__(self) -> None:
        self._size = 0
        self._reservations: list[Reservation] = []

    def grow_to(self, size: int) -> None:
        if size > self._size:
            self._reservations.append(Reservation(size - self._size))
            self._size = size


class SimulatedGraph:
    """A SimulatedGraph is a tape of launches, each with the memory that it reads and writes."""

    def __init__(self) -> None:
        self._tape: list[tuple[Callable[[], Any], list[tuple[int, Tensor]]]] = []
        self._names: Counter[str] = Counter()
        self._first_allocation = 0
        self._own_memory: dict[int, Tensor] = {}
        # As on a GPU, a graph does not keep alive the tensors that were made before it.
        self._borrowed: dict[int, tuple[weakref.ref[DeviceAllocation], str]] = {}
        self._pool = _MemoryPool()
        self._refusal: str | None = None

    def pool(self) -> _MemoryPool:
        """Returns its memory pool, which a later capture may share."""
        return self._pool

    @contextmanager
    def capturing(self, pool: _MemoryPool | None = None) -> Iterator[None]:
        """Records this thread's launches. What they compute cannot be read before a replay."""
        if this_thread.capturing is not None:
            this_thread.capturing.refuse("another capture")
        self._first_allocation = next(allocation_numbers)
        usage = DeviceCounts(peak=memory.used)
        active_counts.append(usage)
        this_thread.capturing = self
        try:
            yield
        finally:
            this_thread.capturing = None
            active_counts[:] = [counts for counts in active_counts if counts is not usage]
        if self._refusal is not None:  # Catching the error does not save a capture.
            raise RuntimeError(self._refusal)
        self._pool = pool or self._pool
        self._pool.grow_to(usage.peak - memory.used)
        with below_autograd():
            for host in self._own_memory.values():
                storage: Any = host.untyped_storage()
                storage.fill_(0xFF)  # NaN in every float type, and -1 in integers.

    def refuse(self, what: str) -> None:
        """Fails the capture, because of something that a graph cannot hold."""
        self._refusal = (
            f"operation not permitted when stream is capturing: {what} at {calling_line()}"
        )
        raise RuntimeError(self._refusal)

    def owns(self, tensor: Tensor) -> bool:
        """Returns whether a device tensor's memory was allocated during this capture."""
        allocation = allocation_of(tensor)
        return allocation is None or allocation.number > self._first_allocation

    def record(
        self,
        name: str,
        work: Callable[[], Any],
        tensors: Iterable[Tensor],
        outputs: Sequence[tuple[int, Tensor]] = (),
    ) -> None:
        """Adds a launch that uses these device tensors.

        Each of `outputs` is a position among the leaves of the work's result, and the host alias
        to which a replay writes that leaf.
        """
        self._tape.append((work, list(outputs)))
        self._names[name] += 1
        for allocation in filter(None, map(allocation_of, tensors)):
            if allocation.number > self._first_allocation:
                self._own_memory[allocation.number] = allocation.host
            elif allocation.size and allocation.number not in self._borrowed:
                use = f"{name} at {calling_line()}"
                self._borrowed[allocation.number] = weakref.ref(allocation), use

    def replay(self) -> None:
        """Runs the tape, as one launch."""
        if this_thread.capturing is not None:
            this_thread.capturing.refuse("a graph's replay")
        for allocation, use in self._borrowed.values():
            if allocation() is None:
                raise RuntimeError(
                    f"A graph was replayed after a tensor of its {use} had been freed. "
                    "A GPU would use whatever now lies at that address."
                )
        count_launch("graph")
        for counts in active_counts:
            counts.replayed.update(self._names)
        with without_function_modes(), below_autograd(), torch.no_grad():
            for work, outputs in self._tape:
                result = work()
                leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
                for position, output in outputs:
                    output.copy_(leaves[position])
