"""Copies between the host and the simulated device, and the host's waits for that device."""

from collections import deque
from functools import partial
from itertools import count

import torch
from torch import Tensor

from omni_core.testing.simulated.counts import count_transfer, count_wait
from omni_core.testing.simulated.graphs import this_thread
from omni_core.testing.simulated.memory import host_alias, is_pinned

queue_positions = count()
_downloads: deque[tuple[int, Tensor, Tensor]] = deque()  # A position, a target and its values.


def wait(cause: str, position: float = torch.inf) -> None:
    """Has the host wait for the work that was queued before a position, or for all of it."""
    if this_thread.capturing is not None:
        this_thread.capturing.refuse(cause)
    count_wait(cause)
    finish_downloads(position)


def finish_downloads(position: float = torch.inf) -> None:
    """Writes the results of the non-blocking downloads that were queued before a position."""
    while _downloads and _downloads[0][0] < position:
        _, target, values = _downloads.popleft()
        target.data.copy_(values)


def upload(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Copies a host tensor to a device tensor."""
    if not (non_blocking and is_pinned(source)):
        wait("a blocking copy to the device")
    work = partial(_read_host, host_alias(target), source)
    if this_thread.capturing is not None:
        this_thread.capturing.record("upload", work, [target])
    else:
        work()


def download(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Copies a device tensor to a host tensor. A non-blocking copy arrives at the next wait."""
    if not (non_blocking and is_pinned(target)):
        wait("a blocking copy to the host")
        count_transfer(source.nbytes, is_upload=False)
        target.copy_(host_alias(source))
        return
    work = partial(_queue_download, target, host_alias(source))
    if this_thread.capturing is not None:
        this_thread.capturing.record("download", work, [source])
    else:
        work()


def _read_host(target: Tensor, source: Tensor) -> None:
    count_transfer(source.nbytes, is_upload=True)
    # The device runs its queue in order, so it sees what it has itself written to the host.
    if any(queued.untyped_storage() is source.untyped_storage() for _, queued, _ in _downloads):
        finish_downloads()
    target.copy_(source)


def _queue_download(target: Tensor, source: Tensor) -> None:
    count_transfer(source.nbytes, is_upload=False)
    _downloads.append((next(queue_positions), target, source.clone()))
