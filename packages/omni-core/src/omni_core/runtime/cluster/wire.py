"""What crosses between the driver and actors. Anything large goes through Ray's object store."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import ray

from omni_core.api import Chunk, Connector, OmniError
from omni_core.runtime.channel import Pickler
from omni_core.runtime.cluster.connection import calling, fetch
from omni_core.runtime.executor import Parcel

_STORED_FROM_BYTES = 64 * 1024


class Stored(NamedTuple):
    """Ray frees the object when the last of these has gone, in any process."""

    reference: Any


Packed = bytes | Stored | Parcel


def pack(value: object) -> Packed:
    """A copy, so the value may then change."""
    if isinstance(value, Parcel):  # Ray must see the reference in its ticket, to count it.
        return value
    large: list[Any] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _STORED_FROM_BYTES):
            large.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    Pickler(body := io.BytesIO(), protocol=5, buffer_callback=is_small).dump(value)
    if not large and body.tell() < _STORED_FROM_BYTES:
        return body.getvalue()
    with calling:
        return Stored(ray.put([np.frombuffer(body.getbuffer(), np.uint8), *large]))


def unpack(packed: Any, meanwhile: Callable[[], object] = bool) -> Any:
    if not isinstance(packed, Stored):
        return pickle.loads(packed) if isinstance(packed, bytes) else packed
    try:
        body, *large = fetch(packed.reference, meanwhile)
    except ray.exceptions.ObjectLostError:
        raise OmniError("A chunk was lost with the replica that made it. Try again.") from None
    # The store's pages are read-only, and whoever kept a view of them would keep them in use.
    return pickle.loads(body, buffers=[array.copy() for array in large])


class ObjectStore(Connector):
    """Between two actors: shared memory on one node, and a direct transfer between two."""

    def put(self, chunk: Chunk) -> object:
        return pack(chunk)

    def get(self, ticket: object) -> Chunk:
        chunk: Chunk = unpack(ticket)
        return chunk

    def close(self) -> None:
        pass
