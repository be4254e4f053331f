"""Passes on the chunks that come from a replica in another process, and counts its credit."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any

from omni_core.api import Chunk
from omni_core.runtime.executors.base import TaskOutput

CHECK_FOR_STOP = Chunk()
"""This is put in a backlog when the request is stopped. `emit` then raises for it."""


class ChunkRelay:
    """A ChunkRelay takes one request's chunks from the thread that reads all of a replica's.

    That thread passes a chunk on itself if there is room, so no other has to wake. It never waits:
    anything else goes to the backlog, which the request's own thread works off.
    """

    def __init__(self, output: TaskOutput, window: int, unpack: Callable[[bytes], Chunk]) -> None:
        """The replica may send `window` chunks that have not been passed on."""
        self.output = output
        self.backlog: SimpleQueue[Any] = SimpleQueue()
        self.passed_on = 0
        self._unpack = unpack
        # Credit goes back at half the window, so that a replica need not stop to wait for it.
        self._credit_interval = max(window // 2, 1)
        # Each count has one writer. While they differ, only the request's thread may emit.
        self._holds = 0
        self._releases = 0
        output.on_stop = partial(self.backlog.put, CHECK_FOR_STOP)

    def receive(self, item: object) -> bool:
        """Takes the next item, and returns whether credit is due. Bytes are a packed chunk."""
        if self._holds == self._releases and type(item) is bytes:
            try:
                is_taken = self.output.offer(self._unpack(item))
            except Exception:  # The request's thread will meet the same error, and report it.
                is_taken = False
            if is_taken:
                return self.count_passed_on()
        self.hold()
        self.backlog.put(item)
        return False

    def hold(self) -> None:
        """Leaves all chunks to the request's thread, until that calls `release`."""
        self._holds += 1

    def release(self) -> None:
        """Ends one hold. `receive` begins one for each item that it puts in the backlog."""
        self._releases += 1

    def discard_backlog(self) -> None:
        """Drops what is left when the request ends, since its chunks may hold others' memory."""
        while not self.backlog.empty():
            self.backlog.get()

    def count_passed_on(self) -> bool:
        """Counts one more chunk as passed on, and returns whether credit is due."""
        self.passed_on += 1
        return self.passed_on % self._credit_interval == 0


def pass_on(
    items: Iterable[tuple[int, object]], relays: Mapping[int, ChunkRelay]
) -> dict[int, int]:
    """Gives each item of one message to the relay with its number, and then wakes their readers.

    It returns, for each run whose credit is due, how many chunks have been passed on in all.
    """
    credits = {}
    outputs = set()
    for number, item in items:
        if relay := relays.get(number):
            outputs.add(relay.output)
            if relay.receive(item):
                credits[number] = relay.passed_on
    for output in outputs:
        output.flush()
    return credits
