"""What crosses between the driver and actors. Anything large goes through Ray's object store."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import ray

from omni_core.api import Chunk, Connector, OmniError
from omni_core.mesh.serialization import decode, encode
from omni_core.runtime.executors.base import ChunkRef
from omni_core.runtime.executors.cluster.connection import calling, fetch

_STORED_FROM_BYTES = 64 * 1024


class Stored(NamedTuple):
    """Ray frees the object when the last of these has gone, in any process."""

    reference: Any


Packed = bytes | Stored | ChunkRef


def pack(value: object) -> Packed:
    """A copy, so the value may then change."""
    if isinstance(value, ChunkRef):  # Ray must see the reference in its ticket, to count it.
        return value
    message, large = encode(value, _STORED_FROM_BYTES)
    if not large and len(message) < _STORED_FROM_BYTES:
        return message
    with calling:
        return Stored(ray.put([np.frombuffer(message, np.uint8), *large]))


def unpack(packed: Any, meanwhile: Callable[[], object] = bool) -> Any:
    if not isinstance(packed, Stored):
        return decode(packed) if isinstance(packed, bytes) else packed
    try:
        message, *large = fetch(packed.reference, meanwhile)
    except ray.exceptions.ObjectLostError:
        raise OmniError("A chunk was lost with the replica that made it. Try again.") from None
    # The store's pages are read-only, and whoever kept a view of them would keep them in use.
    return decode(message.tobytes(), [array.copy() for array in large])


class ObjectStore(Connector):
    """Between two actors: shared memory on one node, and a direct transfer between two."""

    def put(self, chunk: Chunk) -> object:
        return pack(chunk)

    def get(self, ticket: object) -> Chunk:
        chunk: Chunk = unpack(ticket)
        return chunk

    def close(self) -> None:
        pass
