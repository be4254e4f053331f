"""Copies between the host and the simulated device, and the host's waits for that device.

A non-blocking copy of pinned memory is in flight until the host waits for it. Until then a download
has not arrived, and an upload's source must not change.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core.internals.python_device import below_autograd
from omni_core.testing.simulated.counts import calling_line, count_transfer, count_wait
from omni_core.testing.simulated.graphs import this_thread
from omni_core.testing.simulated.memory import host_alias, is_pinned

_WATCHED_VALUES = 4096  # Of a larger upload, only about this many are compared.


class _InFlight(NamedTuple):
    position: int
    target: Tensor | None
    """The host tensor that a download will write."""
    finish: Callable[[], object]


queue_positions = count()
_in_flight: deque[_InFlight] = deque()
_lock = threading.RLock()


def wait(cause: str, position: float = torch.inf) -> None:
    """Has the host wait for the work that was queued before a position, or for all of it."""
    if this_thread.capturing is not None:
        this_thread.capturing.refuse(cause)
    count_wait(cause)
    finish_transfers(position)


def finish_transfers(position: float = torch.inf) -> None:
    """Ends the non-blocking copies that were queued before a position."""
    with _lock, below_autograd():
        while _in_flight and _in_flight[0].position < position:
            _in_flight.popleft().finish()


def upload(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Copies a host tensor to a device tensor."""
    if non_blocking and is_pinned(source):
        _queue("upload", partial(_start_upload, host_alias(target), source), target)
    else:
        wait("a blocking copy to the device")
        count_transfer(source.nbytes, is_upload=True)
        host_alias(target).copy_(source)


def download(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Copies a device tensor to a host tensor."""
    if non_blocking and is_pinned(target):
        _queue("download", partial(_start_download, target, host_alias(source)), source)
    else:
        wait("a blocking copy to the host")
        count_transfer(source.nbytes, is_upload=False)
        target.copy_(host_alias(source))


def _queue(name: str, start: Callable[[], None], on_device: Tensor) -> None:
    if this_thread.capturing is None:
        start()
    else:
        this_thread.capturing.record(name, start, [on_device])


def _start_upload(target: Tensor, source: Tensor) -> None:
    count_transfer(source.nbytes, is_upload=True)
    storage = source.untyped_storage()
    with _lock:
        # The device runs its queue in order, so it sees what it has itself written to the host.
        written = (copy.target for copy in _in_flight if copy.target is not None)
        if any(tensor.untyped_storage() is storage for tensor in written):
            finish_transfers()
        target.copy_(source)
        check = partial(_require_unchanged, source.detach(), _watched(source), calling_line())
        _in_flight.append(_InFlight(next(queue_positions), None, check))


def _start_download(target: Tensor, source: Tensor) -> None:
    count_transfer(source.nbytes, is_upload=False)
    arrive = partial(target.detach().copy_, source.clone())
    with _lock:
        _in_flight.append(_InFlight(next(queue_positions), target, arrive))


def _watched(source: Tensor) -> Tensor:
    """Returns a copy of some of a tensor's values, as bytes, so that a NaN equals itself."""
    step = source.numel() // _WATCHED_VALUES + 1
    values = source.detach().reshape(-1)[::step]
    return values.new_empty(values.shape).copy_(values).view(torch.uint8)


def _require_unchanged(source: Tensor, earlier: Tensor, line: str) -> None:
    if not torch.equal(_watched(source), earlier):
        raise RuntimeError(
            f"The host wrote to pinned memory while the non-blocking upload at {line} could still "
            "be reading it. Wait for an event that was recorded after that upload first."
        )
