"""Defines the messages between a parent and its worker process.

The control channel carries the setup, and then all that is small and frequent: heartbeats and
batches of chunks from the worker, and new calls, credits and stops from the parent. Each call also
has a channel of its own, for its request, its large chunks and its reply. So a video or a slow
reader never holds up another request's tokens.
"""

import pickle
from typing import NamedTuple

from omni_core.api import Chunk, Request, Text
from omni_core.mesh.channel import PickledMessage, unpickle_nested
from omni_core.runtime.executors.base import ChunkRef, ExecutorTask
from omni_core.runtime.text_chunks import text_from_values, values_of_text

END_OF_UPSTREAM = None
UPSTREAM_FAILED = False
ON_OWN_CHANNEL = None
"""Stands in a `ChunkBatch` for a large chunk or the reply, which follows on the call's channel."""

_LARGE_BYTES = 64 * 1024


class NewCall(NamedTuple):
    """A NewCall comes before the descriptor of a call's own channel."""

    run_number: int | None
    """For a `RunCall`, the number by which other messages refer to it."""


class CheckCall(NamedTuple):
    """A CheckCall asks the worker to check a request. It answers None, or an error."""

    request: Request


class RunCall(NamedTuple):
    """A RunCall asks the worker to serve a request. It sends chunks, and then None or an error.

    If there is an upstream, the parent opens a second channel, on which the worker asks for each
    chunk. The answer is that chunk, or `END_OF_UPSTREAM`, or `UPSTREAM_FAILED`.
    """

    task: ExecutorTask
    has_upstream: bool


class ReportCall(NamedTuple):
    """A ReportCall asks the worker for its kernel reports."""


class SleepCall(NamedTuple):
    """A SleepCall asks the worker's stage to sleep. It answers the bytes freed, or an error."""


class WakeCall(NamedTuple):
    """A WakeCall asks the worker's stage to wake. It answers None, or an error."""


class ChunkBatch(NamedTuple):
    """A ChunkBatch holds what a worker's requests have emitted since the last one, in order."""

    items: list[tuple[int, bytes | None]]
    """Each is a run's number, and a small chunk from `pack_chunk` or `ON_OWN_CHANNEL`."""


class Credits(NamedTuple):
    """Credits let runs send more, since the parent has passed their earlier chunks on."""

    passed_on: dict[int, int]
    """By run number, how many of its chunks have been passed on in all."""


class StopRun(NamedTuple):
    """A StopRun makes the run's next `emit` raise."""

    run_number: int


def pack_chunk(chunk: Chunk) -> bytes | PickledMessage:
    """Returns a small chunk as bytes for a `ChunkBatch`, or a large one as a message of its own."""
    if type(chunk) is Text:
        body = pickle.dumps(values_of_text(chunk))
        if len(body) < _LARGE_BYTES:
            return body
    pickled = PickledMessage.of(chunk)
    is_in_connector = isinstance(chunk, ChunkRef)  # It may hold any amount of that one's memory.
    is_large = is_in_connector or pickled.large_buffers or len(pickled.body) >= _LARGE_BYTES
    return pickled if is_large else pickled.body


def unpack_chunk(body: bytes) -> Chunk:
    """Returns the small chunk that `pack_chunk` made these bytes from."""
    value = unpickle_nested(body)
    return text_from_values(value) if type(value) is tuple else value
