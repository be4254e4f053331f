"""Carries messages between a process and a child that it started on the same machine.

A message is one frame of `multiprocessing.connection`, which holds a pickle. If it has buffers in
shared memory, their descriptors follow the frame. Only our own child holds the other end, so
unpickling is safe here. Whatever may cross a network uses `serialization` instead.
"""

import io
import os
import pickle
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch

from omni_core.mesh.serialization import tensor_bytes, tensor_from_bytes
from omni_core.mesh.shared_memory import SharedMemory

_MIN_SHARED_BYTES = 64 * 1024
_MAX_DESCRIPTORS = 250  # Linux passes at most 253 in one message.
_DESCRIPTOR_CARRIER = b"\0"  # A socket passes descriptors only along with some data.
_NO_LOCATIONS = pickle.dumps([])


class ClosedError(Exception):
    """The other end has closed, or its process has ended."""


class _TensorPickler(pickle.Pickler):
    """Pickles a tensor as a plain buffer, which can then go by shared memory."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return tensor_from_bytes, (tensor_bytes(value), value.dtype, value.shape)
        if isinstance(value, MappingProxyType):
            return dict, (dict(value),)
        return NotImplemented


class PickledMessage(NamedTuple):
    """A PickledMessage is a value that is ready to be sent, so that its size is known."""

    body: bytes
    large_buffers: Sequence[pickle.PickleBuffer]
    """What the body leaves out, to go by shared memory. These are views of the value's own data."""

    @classmethod
    def of(cls, message: object, shares_memory: bool = True) -> Self:
        """Pickles any value. Unless it `shares_memory`, the body holds all of it."""
        large_buffers: list[pickle.PickleBuffer] = []

        def stays_in_body(buffer: pickle.PickleBuffer) -> bool:
            if not shares_memory or buffer.raw().nbytes < _MIN_SHARED_BYTES:
                return True
            large_buffers.append(buffer)
            return False

        body = io.BytesIO()
        _TensorPickler(body, protocol=5, buffer_callback=stays_in_body).dump(message)
        return cls(body.getvalue(), large_buffers)


def unpickle_nested(body: bytes) -> Any:
    """Returns a value that came pickled inside a channel's message. No other bytes are safe.

    Values are nested so that one that cannot be read spoils nothing else in the message.
    """
    return pickle.loads(body)


class _Frames(Connection):
    """Frames messages on a socket's own descriptor. A copy would double what each request holds."""

    def __del__(self) -> None:
        """Leaves the descriptor of a channel that was never closed to its socket's finalizer."""


class Channel:
    """A Channel is one end of a two-way stream of messages. Any thread may use it.

    With a `SharedMemory` at both ends, large arrays and tensors go through that.
    """

    def __init__(self, end: socket.socket, memory: SharedMemory | None = None) -> None:
        end.settimeout(None)
        self._socket = end
        self._frames = _Frames(end.fileno())
        self._memory = memory
        self._send_lock = threading.Lock()
        self._receive_lock = threading.Lock()

    @classmethod
    def pair(cls, memory: SharedMemory | None = None) -> tuple[Self, socket.socket]:
        """Returns a new channel, and its far end, to be passed to a child and then closed."""
        near, far = socket.socketpair()
        return cls(near, memory), far

    @classmethod
    def inherit(cls, descriptor: int, memory: SharedMemory | None = None) -> Self:
        """Returns the channel whose far end this process was given. Its children do not get it."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor), memory)

    def send(self, message: object) -> None:
        """Sends any value that can be pickled."""
        self.send_pickled(PickledMessage.of(message, self._memory is not None))

    def send_pickled(self, message: PickledMessage) -> None:
        """Sends a value that has been pickled already."""
        if not message.large_buffers:
            self._write(_NO_LOCATIONS + message.body, ())
            return
        assert self._memory is not None
        with ExitStack() as until_sent:
            descriptors, locations = self._memory.lend(message.large_buffers, until_sent)
            self._write(pickle.dumps(locations) + message.body, descriptors)

    def receive(self) -> Any:
        """Waits for the next message, and returns it."""
        try:
            with self._receive_lock:
                frame = io.BytesIO(self._frames.recv_bytes())
                locations = pickle.load(frame)
                descriptors = self._read_descriptors() if locations else []
        except (OSError, EOFError) as error:
            raise ClosedError from error
        if self._memory is None or not locations:
            return pickle.load(frame)
        return pickle.load(frame, buffers=self._memory.borrow(descriptors, locations))

    def poll(self, seconds: float) -> bool:
        """Waits up to this long, and returns whether `receive` would return or raise at once."""
        try:
            with self._receive_lock:
                return self._frames.poll(seconds)
        except OSError as error:
            raise ClosedError from error

    def open(self, announcement: object = None) -> "Channel":
        """Returns another channel to the same process, which takes it with `accept`.

        If there is an announcement, that process receives it just before.
        """
        frame = None if announcement is None else _NO_LOCATIONS + pickle.dumps(announcement)
        channel, far = Channel.pair(self._memory)
        with far:
            try:
                self._write(frame, [far.fileno()])
            except BaseException:
                channel.close()
                raise
        return channel

    def accept(self) -> "Channel":
        """Waits for the other process to call `open`, and returns this end of the new channel."""
        try:
            with self._receive_lock:
                (descriptor,) = self._read_descriptors()
        except OSError as error:
            raise ClosedError from error
        return Channel.inherit(descriptor, self._memory)

    def hang_up(self) -> None:
        """Ends the stream, which wakes the threads that wait at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Hangs up, and releases the descriptor."""
        self.hang_up()
        with self._send_lock, self._receive_lock:  # No frame may be half read as it closes.
            self._close_descriptor()

    def close_in_fork(self) -> None:
        """Drops a forked child's copy of the descriptor, and leaves the parent's stream open."""
        self._close_descriptor()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _close_descriptor(self) -> None:
        self._socket.detach()  # So that both know it has gone, and only one closes it.
        self._frames.close()

    def _write(self, frame: bytes | None, descriptors: Sequence[int]) -> None:
        try:
            with self._send_lock:
                if frame is not None:
                    self._frames.send_bytes(frame)
                if descriptors:
                    socket.send_fds(self._socket, [_DESCRIPTOR_CARRIER], descriptors)
        except OSError as error:
            raise ClosedError from error

    def _read_descriptors(self) -> list[int]:
        _, descriptors, _, _ = socket.recv_fds(
            self._socket, len(_DESCRIPTOR_CARRIER), _MAX_DESCRIPTORS
        )
        if not descriptors:
            raise ClosedError
        return descriptors
