"""Packs the requests and chunks that cross between the driver and actors, without pickle.

Anything large goes through Ray's object store.
"""

from typing import Any, NamedTuple

import numpy as np
import ray

from omni_core.api import Chunk, Connector, OmniError
from omni_core.mesh.serialization import decode, encode
from omni_core.runtime.executors.base import ChunkRef
from omni_core.runtime.executors.cluster.connection import WhileWaiting, calling_ray, fetch

_MIN_STORED_BYTES = 64 * 1024


class StoredValue(NamedTuple):
    """A StoredValue refers to an object, which Ray frees when no process has one of these left."""

    reference: Any


Packed = bytes | StoredValue | ChunkRef


def pack(value: object) -> Packed:
    """Returns a value in a form for another process. It is a copy, so the value may then change."""
    if isinstance(value, ChunkRef):  # Ray must see the reference in its ticket, to count it.
        return value
    message, large_buffers = encode(value, _MIN_STORED_BYTES)
    if not large_buffers and len(message) < _MIN_STORED_BYTES:
        return message
    with calling_ray:
        return StoredValue(ray.put([np.frombuffer(message, np.uint8), *large_buffers]))


def unpack(packed: Any, while_waiting: WhileWaiting | None = None) -> Any:
    """Undoes `pack`."""
    if isinstance(packed, bytes):
        return decode(packed)
    if not isinstance(packed, StoredValue):
        return packed
    try:
        message, *large_buffers = fetch(packed.reference, while_waiting)
    except ray.exceptions.ObjectLostError:
        raise OmniError("A chunk was lost with the replica that made it. Try again.") from None
    # The store's pages are read-only, and whoever kept a view of them would keep them in use.
    return decode(message.tobytes(), [buffer.copy() for buffer in large_buffers])


class ObjectStoreConnector(Connector):
    """This connects two actors: by shared memory on one node, and a direct transfer between two."""

    def put(self, chunk: Chunk) -> object:
        return pack(chunk)

    def get(self, ticket: object) -> Chunk:
        chunk: Chunk = unpack(ticket)
        return chunk

    def close(self) -> None:
        pass
