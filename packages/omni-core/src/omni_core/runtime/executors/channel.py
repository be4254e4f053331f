"""Messages between our own processes, over a socket pair. Tensors go by shared memory."""

import io
import pickle
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch

from omni_core.runtime.connectors.shared_memory import SharedMemory

_SIZE = struct.Struct("Q")
_SHARED_FROM_BYTES = 64 * 1024
_MAX_DESCRIPTORS = 250


class ClosedError(Exception):
    """The other end has closed, or its process has ended."""


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().resolve_conj().contiguous().view(-1)
            raw = flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()
            return _tensor, (raw, value.dtype, value.shape)
        return (dict, (dict(value),)) if isinstance(value, MappingProxyType) else NotImplemented


def _tensor(raw: np.ndarray[Any, Any], dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return (
        torch.from_numpy(raw).view(dtype).view(shape)
        if len(raw)
        else torch.empty(shape, dtype=dtype)
    )


class Channel:
    def __init__(self, end: socket.socket, memory: SharedMemory) -> None:
        end.settimeout(None)
        self._socket, self._memory, self._sending = end, memory, threading.Lock()

    def send(self, message: object) -> None:
        large: list[pickle.PickleBuffer] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < _SHARED_FROM_BYTES):
                large.append(buffer)
            return small

        Pickler(body := io.BytesIO(), protocol=5, buffer_callback=is_small).dump(message)
        with ExitStack() as sent:
            descriptors, places = self._memory.lend(large, sent) if large else ([], [])
            self._write(pickle.dumps(places) + body.getvalue(), descriptors)

    def receive(self) -> Any:
        data, descriptors = self._read()
        stream = io.BytesIO(data)
        buffers = self._memory.borrow(descriptors, pickle.load(stream))
        return pickle.load(stream, buffers=buffers)

    def open(self) -> "Channel":
        """Another channel, which the far end takes with `accept`."""
        near, far = socket.socketpair()
        with far, ExitStack() as on_failure:
            on_failure.enter_context(near)
            self._write(b"", [far.fileno()])
            on_failure.pop_all()
        return Channel(near, self._memory)

    def accept(self) -> "Channel":
        end = socket.socket(fileno=self._read()[1][0])
        end.set_inheritable(False)
        return Channel(end, self._memory)

    def hang_up(self) -> None:
        """Wakes the threads that wait at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.hang_up()
        self._socket.close()

    def _write(self, data: bytes, descriptors: Sequence[int]) -> None:
        try:
            with self._sending:
                framed = _SIZE.pack(len(data)) + data
                done = socket.send_fds(self._socket, [framed], descriptors) if descriptors else 0
                if done < len(framed):
                    self._socket.sendall(memoryview(framed)[done:])
        except OSError as error:
            raise ClosedError from error

    def _read(self) -> tuple[bytearray, list[int]]:
        try:
            head, descriptors, _, _ = socket.recv_fds(self._socket, _SIZE.size, _MAX_DESCRIPTORS)
            (size,) = _SIZE.unpack(head)
            left = memoryview(data := bytearray(size))
            while left:
                if not (count := self._socket.recv_into(left)):
                    raise ClosedError
                left = left[count:]
        except (OSError, struct.error) as error:
            raise ClosedError from error
        return data, descriptors
