"""What `torch.sim` is: the part of an accelerator's module that omni and its libraries call.

Work runs as soon as it is queued, so streams order nothing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from omni_core.testing.simulated.graphs import SimulatedGraph, this_thread
from omni_core.testing.simulated.memory import memory
from omni_core.testing.simulated.transfers import finish_transfers, queue_positions, wait


class _Event:
    def __init__(self, **options: Any) -> None:
        self._position = -1

    def record(self, stream: object = None) -> None:
        self._position = next(queue_positions)

    def wait(self, stream: object = None) -> None:
        pass

    def query(self) -> bool:
        finish_transfers(self._position)
        return True

    def synchronize(self) -> None:
        wait("an event", self._position)


class _Stream:
    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def synchronize(self) -> None:
        wait("synchronize")


class _DeviceModule:
    Event = _Event
    Stream = _Stream
    Graph = SimulatedGraph

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: object) -> None:
        pass

    def device(self, device: object) -> AbstractContextManager[None]:
        return nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    # Random operators draw from the host's generator, so the device has no state of its own.
    def manual_seed_all(self, seed: int) -> None:
        pass

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        pass

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return max(memory.capacity - memory.used, 0), memory.capacity

    def memory_allocated(self, device: object = None) -> int:
        return memory.used

    memory_reserved = memory_allocated

    def empty_cache(self) -> None:
        pass

    def synchronize(self, device: object = None) -> None:
        wait("synchronize")

    def current_stream(self, device: object = None) -> _Stream:
        return _Stream()

    def set_stream(self, stream: object) -> None:
        pass

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()

    def is_current_stream_capturing(self) -> bool:
        return this_thread.capturing is not None

    @contextmanager
    def graph(self, graph: SimulatedGraph, **options: Any) -> Iterator[None]:
        wait("the start of a capture")
        with graph.capturing(options.get("pool")):
            yield


DEVICE_MODULE = _DeviceModule()
