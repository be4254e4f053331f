"""Carries chunks on Mooncake's transfer engine. The reader pulls them, by RDMA or TCP.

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
from omni_core.mesh.shared_memory import Bytes
from omni_core.plugin.errors import summarize, unknown
from omni_core.runtime.connectors.mooncake_pool import BLOCK, RECEIPT_BYTES, SlotPool

_NAME = "MooncakeTransferEngineConnector"
_KEYS = ("host", "protocol", "device_name", "memory_pool_size", "memory_pool_device")
_VOCODER_KEYS = ("initial_codec_chunk_frames", "codec_chunk_frames", "codec_left_context_frames")
_SIDE_CHANNEL_KEYS = ("zmq_port", "sender_zmq_port", "sender_host", "role")
_ANY_HOST = ("auto", "", "*", "0.0.0.0", "::")
_ALIGNMENT = 64
_DEFAULT_POOL_BYTES = 2**30
_DEFAULT_ROUTE = "00000000"  # Its destination in /proc/net/route.


class Offer(NamedTuple):
    """An Offer says where a chunk's large buffers wait to be read."""

    sender: str
    address: int
    sizes: list[int]
    checksums: list[int]
    receipt: int
    serial: int


class MooncakeConnector(Connector):
    """A MooncakeConnector is one end of an edge, with an engine and a memory pool of its own."""

    def __init__(self, extra: Mapping[str, Any]) -> None:
        settings = checked_extra(extra)
        host = settings.get("host", "auto")
        if host.lower() in _ANY_HOST:
            host = _default_address()
        engine = _start_engine(host, settings)
        pool = SlotPool(settings["memory_pool_size"])
        if engine.register_memory(pool.memory.ctypes.data, len(pool.memory)):
            raise OmniError("Mooncake cannot register its memory. Lower `memory_pool_size`.")
        # The engine's threads use the memory until they end, so it must live as long as the engine.
        weakref.finalize(engine, [pool.memory].clear)
        bracketed_host = f"[{host}]" if ":" in host else host
        self._address = f"{bracketed_host}:{engine.get_rpc_port()}"
        self._open: tuple[Any, SlotPool] | None = engine, pool

    def put(self, chunk: Chunk) -> tuple[bytes, Offer | None]:
        pool = self._engine_and_pool()[1]
        message, large = encode(chunk, BLOCK)
        if not large:
            return message, None
        sizes = [len(buffer) for buffer in large]
        slot = pool.take(_starts(sizes)[-1])
        copies = _split(slot.memory, sizes)
        for copy, buffer in zip(copies, large, strict=True):
            copy[:] = buffer
        checksums = _checksums(copies)
        address = slot.memory.ctypes.data
        pool.offer(slot)
        offer = Offer(self._address, address, sizes, checksums, slot.receipt, slot.serial)
        return message, offer

    def get(self, ticket: Any) -> Chunk:
        message, offer = ticket
        chunk: Chunk = decode(message, self._pull(offer) if offer else ())
        return chunk

    def close(self) -> None:
        """Drops the engine, which has no such method: it ends with its last reference."""
        opened = self._open
        self._open = None
        if opened is not None:
            _, pool = opened
            pool.is_closed = True

    def _engine_and_pool(self) -> tuple[Any, SlotPool]:
        opened = self._open
        if opened is None:
            raise OmniError("The Mooncake connector has been closed.")
        return opened

    def _pull(self, offer: Offer) -> list[Bytes]:
        engine, pool = self._engine_and_pool()
        size = _starts(offer.sizes)[-1]
        slot = pool.take(size)
        try:
            local_address = slot.memory.ctypes.data
            if engine.transfer_sync_read(offer.sender, local_address, offer.address, size):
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
            slot.memory[:RECEIPT_BYTES].view(np.int64)[0] = offer.serial
            # If this fails, the slot gives way later like a cancelled one.
            engine.transfer_sync_write(offer.sender, local_address, offer.receipt, RECEIPT_BYTES)
            return buffers
        finally:
            pool.give_back(slot)
            del engine  # An error's traceback would keep it listening after `close`.


def _starts(sizes: list[int]) -> list[int]:
    """Returns the aligned offset of each buffer in a slot, and then the size of the slot."""
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _split(memory: Bytes, sizes: list[int]) -> list[Bytes]:
    return [memory[start:][:size] for start, size in zip(_starts(sizes), sizes, strict=False)]


def _checksums(buffers: list[Bytes]) -> list[int]:
    return [zlib.crc32(buffer.data) for buffer in buffers]


def checked_extra(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the keys, without Mooncake, and returns them with the pool's size in bytes."""
    settings = {key: value for key, value in extra.items() if value is not None}
    known = (*_KEYS, *_VOCODER_KEYS)
    for key, value in settings.items():
        if key in _SIDE_CHANNEL_KEYS:
            if value != "auto":
                raise InputError(
                    f"{_NAME} has no use for `{key}: {value}`, since each chunk's ticket names "
                    "its sender. Remove it."
                )
        elif key not in known:
            raise unknown(f"key in the `extra` of {_NAME}:", key, known)
        elif key in ("host", "device_name") and not isinstance(value, str):
            raise InputError(f"The `{key}` of {_NAME} must be text, not {value!r}.")
    if settings.get("protocol", "tcp") not in ("rdma", "tcp"):
        raise unknown(f"`protocol` of {_NAME}:", str(settings["protocol"]), ("rdma", "tcp"))
    if settings.get("protocol") == "tcp" and settings.get("device_name"):
        raise InputError("`device_name` chooses RDMA devices. Remove it, or `protocol: tcp`.")
    device = settings.get("memory_pool_device", "cpu")
    if device != "cpu":
        raise InputError(f"{_NAME} has no `memory_pool_device: {device}`. Use `cpu`.")
    size = byte_count("memory_pool_size", settings.get("memory_pool_size", _DEFAULT_POOL_BYTES))
    return settings | {"memory_pool_size": size}


def _start_engine(host: str, settings: Mapping[str, Any]) -> Any:
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise OmniError(
            f"{_NAME} cannot import Mooncake ({summarize(error)}). Install `omni-core[mooncake]`, "
            "and the system's libibverbs, libnuma and libcurl."
        ) from error
    # Mooncake ignores the protocol that it is given: it uses RDMA exactly if it finds a device.
    protocol = settings.get("protocol")
    devices = settings.get("device_name") or os.environ.get("RDMA_DEVICE_NAME", "")
    if protocol == "tcp":
        devices = "none"
    elif protocol or devices:
        topology = json.loads(TransferEngine().get_local_topology(devices)) or {}
        if not any(any(device_lists) for device_lists in topology.values()):
            named = f" named {devices}" if devices else ""
            raise InputError(
                f"Mooncake finds no RDMA device{named}. Use "
                "`protocol: tcp` with no `device_name`, or install the device's driver."
            )
    _check_host(host)
    engine = TransferEngine()
    if status := engine.initialize(host, "P2PHANDSHAKE", protocol or "rdma", devices):
        raise OmniError(f"Mooncake could not start on {host} (status {status}). See its log.")
    return engine


def _check_host(host: str) -> None:
    """Refuses another machine's name. Mooncake would start with it, and every read would fail."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except (OSError, TypeError) as error:
        raise InputError(
            f"`host: {host}` is no address of this machine ({summarize(error)}). Use `auto`."
        ) from error


def _default_address() -> str:
    """Returns the address of the default route's interface, or else of any that is up."""
    routes: list[list[str]] = []
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    defaults = {route[0] for route in routes if route[1] == _DEFAULT_ROUTE}
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    ranked = []
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name in up and entry.family == socket.AF_INET:
                is_loopback = entry.address.startswith("127.")
                ranked.append((name not in defaults, is_loopback, entry.address))
    return min(ranked)[-1] if ranked else "127.0.0.1"
