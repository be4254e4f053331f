"""Keeps a layer's whole output between two passes: on the device, on the host, or in a file."""

import errno
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core.api import OmniError
from omni_core.weights.memory.free import HOST
from omni_core.weights.memory.heap import short_lived_like
from omni_core.weights.memory.pages import scratch_error, scratch_folder


class ActivationFormat(NamedTuple):
    """An ActivationFormat describes the activation that a store holds."""

    shape: tuple[int, int, int]
    """Rows, columns and channels. In this order, any band of rows is one run of bytes."""
    dtype: torch.dtype
    device: torch.device
    """Where the rows are computed and read."""

    @property
    def nbytes(self) -> int:
        """The activation's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class ActivationStore:
    """Holds one picture's rows, which are read and written as [1, channels, rows, columns]."""

    def __init__(self, format: ActivationFormat, place: str) -> None:
        self.format = format
        self.place = place
        """One of "device", "host" and "disk"."""
        self.rows = format.shape[0]

    def read(self, start: int, stop: int) -> Tensor:
        """Returns rows [start, stop). They may be a view, so the caller must not change them."""
        raise NotImplementedError

    def write(self, start: int, band: Tensor) -> None:
        """Stores a band's rows, from row `start` on."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees the memory or the file."""
        raise NotImplementedError


class TensorStore(ActivationStore):
    """Keeps the rows in a tensor, on the device or on the host."""

    def __init__(self, picture: Tensor, device: torch.device, place: str) -> None:
        _, channels, rows, columns = picture.shape
        super().__init__(ActivationFormat((rows, columns, channels), picture.dtype, device), place)
        self._picture = picture

    def read(self, start: int, stop: int) -> Tensor:
        return self._picture[:, :, start:stop].to(self.format.device)

    def write(self, start: int, band: Tensor) -> None:
        self._picture[:, :, start : start + band.shape[2]] = band

    def close(self) -> None:
        del self._picture


class FileStore(ActivationStore):
    """Keeps the rows in a temporary file.

    The file has no name and only its owner's permissions, so nobody else can open it, and it goes
    when the process does. It is written with system calls and never mapped, so a full disk is an
    ordinary error, and its pages do not count as this process's memory.
    """

    def __init__(self, format: ActivationFormat) -> None:
        super().__init__(format, "disk")
        self._row_bytes = format.nbytes // self.rows
        with _explaining_disk_errors():
            self._file = tempfile.TemporaryFile(buffering=0, dir=scratch_folder())  # noqa: SIM115

    def read(self, start: int, stop: int) -> Tensor:
        shape, dtype, device = self.format
        rows = torch.empty(stop - start, *shape[1:], dtype=dtype, device=HOST)
        unread = _bytes_of(rows)
        with _explaining_disk_errors():
            self._file.seek(start * self._row_bytes)
            while unread:
                count = self._file.readinto(unread)
                if not count:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                unread = unread[count:]
        return _as_picture(rows).to(device)

    def write(self, start: int, band: Tensor) -> None:
        rows = band[0].permute(1, 2, 0).contiguous().to(HOST, self.format.dtype)
        unwritten = _bytes_of(rows)
        with _explaining_disk_errors():
            self._file.seek(start * self._row_bytes)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def close(self) -> None:
        self._file.close()


class Storage:
    """Gives out stores, each in the fastest place that has room for it."""

    def __init__(self, device_bytes: float, host_bytes: float) -> None:
        self._room = {"device": device_bytes, "host": host_bytes}
        self._open: list[ActivationStore] = []
        self._spare: ActivationStore | None = None
        self.places: set[str] = set()
        """The places that have been used."""

    def allocate(self, format: ActivationFormat) -> ActivationStore:
        """Returns a store for an activation, which may be the one that was released last."""
        spare = self._spare
        self._spare = None
        if spare is not None:
            if spare.format == format and spare.place == self._place_for(format, spare):
                return spare  # Its pages exist already, which saves a fault for each.
            self._close(spare)
        place = self._place_for(format)
        store = FileStore(format) if place == "disk" else _in_memory(format, place)
        self._open.append(store)
        self.places.add(place)
        return store

    def release(self, store: ActivationStore) -> None:
        """Takes a store back. The latest is kept, in case the next activation has its format."""
        if store not in self._open:
            return
        if self._spare is not None:
            self._close(self._spare)
        self._spare = store

    def close(self) -> None:
        """Frees everything at once, even while an error's traceback still refers to it."""
        for store in list(self._open):
            self._close(store)

    def _close(self, store: ActivationStore) -> None:
        self._open.remove(store)
        store.close()

    def _place_for(self, format: ActivationFormat, replacing: ActivationStore | None = None) -> str:
        others = [store for store in self._open if store is not replacing]
        for place, room in self._room.items():
            used = sum(store.format.nbytes for store in others if store.place == place)
            if used + format.nbytes <= room:
                return place
        return "disk"


def _in_memory(format: ActivationFormat, place: str) -> ActivationStore:
    shape, dtype, device = format
    if place == "host" or device.type == "cpu":
        rows = short_lived_like(torch.empty(shape, device="meta"), dtype)
    else:
        rows = torch.empty(shape, dtype=dtype, device=device)
    return TensorStore(_as_picture(rows), device, place)


def _as_picture(rows: Tensor) -> Tensor:
    return rows[None].permute(0, 3, 1, 2)


def _bytes_of(rows: Tensor) -> memoryview:
    return rows.view(-1).view(torch.uint8).numpy().data


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmniError(
            f"{scratch_error(error)} The VAE's activations wait there when memory is short. A tile "
            "size, such as --vae-tiling 512, needs no disk, but its result is approximate."
        ) from error
