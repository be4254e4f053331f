"""Sends the chunks of all a worker's requests to its parent, together and within their credit."""

import threading
from collections import deque
from contextlib import suppress

from omni_core.api import Chunk, Emitter
from omni_core.mesh.channel import Channel, ClosedError, PickledMessage
from omni_core.runtime.executors.base import CancelledError
from omni_core.runtime.executors.credit import RunCredit
from omni_core.runtime.executors.messages import ON_OWN_CHANNEL, ChunkBatch, pack_chunk


class Outbox:
    """An Outbox gathers chunks into as few messages as it can without ever waiting for more."""

    def __init__(self, control: Channel) -> None:
        self.items: deque[tuple[int, bytes | None]] = deque()
        """What the next `ChunkBatch` will hold. Any thread may append to it."""
        self.last_run_number: int | None = None
        """The run that called `emit` last."""
        self._control = control
        self._sending = threading.Lock()
        self._is_flush_due = threading.Event()
        threading.Thread(target=self._flush_when_due, name="omni-outbox", daemon=True).start()

    def flush(self) -> None:
        """Sends the items, or leaves them to follow the message that is being sent."""
        if not self.items or not self._sending.acquire(blocking=False):
            return
        try:
            if batch := [self.items.popleft() for _ in range(len(self.items))]:
                with suppress(ClosedError):  # The main thread notices too, and ends the worker.
                    self._control.send(ChunkBatch(batch))
        finally:
            self._sending.release()
        if self.items:  # To go on sending for the others would starve this thread's own request.
            self.flush_soon()

    def flush_soon(self) -> None:
        """Has the outbox's thread flush. The threads that are ready to run add theirs meanwhile."""
        if not self._is_flush_due.is_set():
            self._is_flush_due.set()

    def _flush_when_due(self) -> None:
        while True:
            self._is_flush_due.wait()
            self._is_flush_due.clear()
            self.flush()


class WorkerEmitter(Emitter):
    """A WorkerEmitter is the `emit` of one run in a worker.

    A large chunk takes all of the run's credit, which bounds the bytes as well as the chunks.
    """

    def __init__(self, run_number: int, channel: Channel, outbox: Outbox, window: int) -> None:
        self.credit = RunCredit(window)
        self._run_number = run_number
        self._channel = channel
        self._outbox = outbox
        self._emit_lock = threading.Lock()

    def __call__(self, chunk: Chunk) -> None:
        if self.credit.is_stopped:
            raise CancelledError
        if type(chunk) is Chunk:
            return
        with self._emit_lock:
            self.credit.wait()
            # It is packed before `emit` returns, since the stage may then reuse its buffers.
            packed = pack_chunk(chunk)
            if not isinstance(packed, bytes):
                self.credit.spend_all()
                self._send_on_own_channel(packed)
                return
            self.credit.spend()
            self._outbox.items.append((self._run_number, packed))
        # Runs that take turns are in a batch, so others are about to emit. A first chunk, or a lone
        # run's, does not wait even for another thread.
        is_in_batch = self._outbox.last_run_number != self._run_number and self.credit.sent > 1
        self._outbox.last_run_number = self._run_number
        if is_in_batch:
            self._outbox.flush_soon()
        else:
            self._outbox.flush()

    def offer(self, chunk: Chunk) -> bool:
        if not self._emit_lock.acquire(blocking=False):
            return False
        try:
            if not self.credit.is_available():
                return False
            packed = pack_chunk(chunk)
            if not isinstance(packed, bytes):
                return False
            self.credit.spend()
            self._outbox.items.append((self._run_number, packed))
            return True
        finally:
            self._emit_lock.release()

    def flush(self) -> None:
        self._outbox.flush()

    def end(self, reply: object) -> None:
        """Sends the run's reply, which follows all of its chunks."""
        self.credit.stop()
        self._send_on_own_channel(PickledMessage.of(reply))

    def _send_on_own_channel(self, pickled: PickledMessage) -> None:
        # The parent is told first, since a long message is written only as fast as it is read.
        self._outbox.items.append((self._run_number, ON_OWN_CHANNEL))
        self._outbox.flush()
        self._channel.send_pickled(pickled)
