"""A connector on Mooncake's transfer engine: the reader pulls from the sender, by RDMA or TCP.

Only raw buffers go that way. Anyone who reaches Mooncake's ports can write to its memory, so the
message that describes them stays in the ticket.
"""

import json
import os
import socket
import weakref
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from omni_core.api import Chunk, Connector, InputError, OmniError
from omni_core.config.values import byte_count
from omni_core.mesh.serialization import decode, encode
from omni_core.plugin.errors import summarize, unknown
from omni_core.runtime.connectors.mooncake_pool import BLOCK, SlotPool
from omni_core.runtime.connectors.shared_memory import Bytes

_NAME = "MooncakeTransferEngineConnector"
_KEYS = ("host", "protocol", "device_name", "memory_pool_size", "memory_pool_device")
_VOCODER_KEYS = ("initial_codec_chunk_frames", "codec_chunk_frames", "codec_left_context_frames")
_SIDE_CHANNEL_KEYS = ("zmq_port", "sender_zmq_port", "sender_host", "role")
_ANY_HOST = ("auto", "", "*", "0.0.0.0", "::")
_ALIGNMENT = 64


class Offer(NamedTuple):
    """Where a chunk's large buffers wait."""

    sender: str
    address: int
    sizes: list[int]
    checksums: list[int]
    receipt: int
    serial: int


class MooncakeConnector(Connector):
    def __init__(self, extra: Mapping[str, Any]) -> None:
        given = checked_extra(extra)
        host = given.get("host", "auto")
        host = _own_address() if host.lower() in _ANY_HOST else host
        engine, pool = _start_engine(host, given), SlotPool(given["memory_pool_size"])
        if engine.register_memory(pool.memory.ctypes.data, len(pool.memory)):
            raise OmniError("Mooncake cannot register its memory. Lower `memory_pool_size`.")
        weakref.finalize(engine, id, pool.memory)  # The engine's threads use it until they end.
        self._address = f"{f'[{host}]' if ':' in host else host}:{engine.get_rpc_port()}"
        self._open: tuple[Any, SlotPool] | None = engine, pool

    def put(self, chunk: Chunk) -> tuple[bytes, Offer | None]:
        pool = self._parts()[1]
        message, large = encode(chunk, BLOCK)
        if not large:
            return message, None
        sizes = [len(buffer) for buffer in large]
        slot = pool.take(_starts(sizes)[-1])
        for place, buffer in zip(parts := _split(slot.memory, sizes), large, strict=True):
            place[:] = buffer
        checksums, address = _checksums(parts), slot.memory.ctypes.data
        pool.offer(slot)
        offer = Offer(self._address, address, sizes, checksums, slot.receipt, slot.serial)
        return message, offer

    def get(self, ticket: Any) -> Chunk:
        message, offer = ticket
        chunk: Chunk = decode(message, self._pull(offer) if offer else ())
        return chunk

    def close(self) -> None:
        """The engine has no such method: it ends with its last reference."""
        if parts := self._open:
            self._open, parts[1].is_closed = None, True

    def _parts(self) -> tuple[Any, SlotPool]:
        if (parts := self._open) is None:
            raise OmniError("The Mooncake connector has been closed.")
        return parts

    def _pull(self, offer: Offer) -> list[Bytes]:
        engine, pool = self._parts()
        slot = pool.take(size := _starts(offer.sizes)[-1])
        try:
            here = slot.memory.ctypes.data
            if engine.transfer_sync_read(offer.sender, here, offer.address, size):
                raise OmniError(
                    f"Mooncake could not read a chunk from {offer.sender}. Its stage has ended, "
                    "or this machine cannot reach that `host`. Try the request again."
                )
            buffers = _split(slot.memory.copy(), offer.sizes)
            # The slot may have given way, or a transfer that timed out may have gone on writing.
            if _checksums(buffers) != offer.checksums:
                raise OmniError(
                    f"A chunk at {offer.sender} was overwritten before it was read, as when "
                    "Mooncake's pool is full. Raise `memory_pool_size`, and try the request again."
                )
            slot.memory[:8].view(np.int64)[0] = offer.serial
            # If this fails, the slot gives way later like a cancelled one.
            engine.transfer_sync_write(offer.sender, here, offer.receipt, 8)
            return buffers
        finally:
            pool.give_back(slot)
            del engine  # An error's traceback would keep it listening after `close`.


def _starts(sizes: list[int]) -> list[int]:
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _split(memory: Bytes, sizes: list[int]) -> list[Bytes]:
    return [memory[start:][:size] for start, size in zip(_starts(sizes), sizes, strict=False)]


def _checksums(buffers: list[Bytes]) -> list[int]:
    return [zlib.crc32(buffer.data) for buffer in buffers]


def checked_extra(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that were given, with the pool's size in bytes. It needs no Mooncake."""
    given = {key: value for key, value in extra.items() if value is not None}
    for key, value in given.items():
        if key in _SIDE_CHANNEL_KEYS:
            if value != "auto":
                raise InputError(
                    f"{_NAME} has no use for `{key}: {value}`, since each chunk's ticket names "
                    "its sender. Remove it."
                )
        elif key not in (known := (*_KEYS, *_VOCODER_KEYS)):
            raise unknown(f"key in the `extra` of {_NAME}:", key, known)
        elif key in ("host", "device_name") and not isinstance(value, str):
            raise InputError(f"The `{key}` of {_NAME} must be text, not {value!r}.")
    if given.get("protocol", "tcp") not in ("rdma", "tcp"):
        raise unknown(f"`protocol` of {_NAME}:", str(given["protocol"]), ("rdma", "tcp"))
    if given.get("protocol") == "tcp" and given.get("device_name"):
        raise InputError("`device_name` chooses RDMA devices. Remove it, or `protocol: tcp`.")
    if (device := given.get("memory_pool_device", "cpu")) != "cpu":
        raise InputError(f"{_NAME} has no `memory_pool_device: {device}`. Use `cpu`.")
    size = byte_count("memory_pool_size", given.get("memory_pool_size", 2**30))
    return given | {"memory_pool_size": size}


def _start_engine(host: str, given: Mapping[str, Any]) -> Any:
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise OmniError(
            f"{_NAME} cannot import Mooncake ({summarize(error)}). Install `omni-core[mooncake]`, "
            "and the system's libibverbs, libnuma and libcurl."
        ) from error
    # Mooncake ignores the protocol that it is given: it uses RDMA exactly if it finds a device.
    protocol = given.get("protocol")
    devices = given.get("device_name") or os.environ.get("RDMA_DEVICE_NAME", "")
    if protocol == "tcp":
        devices = "none"
    elif protocol or devices:
        found = json.loads(TransferEngine().get_local_topology(devices)) or {}
        if not any(names for choices in found.values() for names in choices):
            raise InputError(
                f"Mooncake finds no RDMA device{f' named {devices}' * bool(devices)}. Use "
                "`protocol: tcp` with no `device_name`, or install the device's driver."
            )
    _check_host(host)
    engine = TransferEngine()
    if status := engine.initialize(host, "P2PHANDSHAKE", protocol or "rdma", devices):
        raise OmniError(f"Mooncake could not start on {host} (status {status}). See its log.")
    return engine


def _check_host(host: str) -> None:
    """Mooncake would start with any name, and every read would then fail."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except (OSError, TypeError) as error:
        raise InputError(
            f"`host: {host}` is no address of this machine ({summarize(error)}). Use `auto`."
        ) from error


def _own_address() -> str:
    """That of the default route's interface, or else of any that is up."""
    routes: list[list[str]] = []
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    defaults = {route[0] for route in routes if route[1] == "00000000"}
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    ranked = [
        (name not in defaults, own.address.startswith("127."), own.address)
        for name, addresses in psutil.net_if_addrs().items()
        for own in addresses
        if name in up and own.family == socket.AF_INET
    ]
    return min(ranked)[2] if ranked else "127.0.0.1"
