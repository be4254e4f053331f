"""Turns values into bytes for a process on another machine, and back, without pickle.

Unpickling runs whatever code the sender names. This format holds only data: JSON, in which every
value but a scalar is a list that starts with a tag, followed by raw buffers. A record names its
class, but is rebuilt without calling it.
"""

import io
import json
import math
import shutil
import struct
import sys
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import import_module, metadata
from numbers import Real
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from omni_core.api import Chunk, InputError, OmniError
from omni_core.plugin import Host
from omni_core.plugin.discovery import discover
from omni_core.plugin.errors import summarize
from omni_core.plugin.families import installed_families

Buffer = NDArray[np.uint8]

_JSON_LENGTH = struct.Struct("<Q")
_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}
_JSON_SCALARS = frozenset({type(None), bool, int, float, str})
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class NotDataError(InputError):
    """A value, such as a function or an open file, has no form in this format."""


class CarriedFile(str):
    """A CarriedFile is a path that is sent with its content. The receiver gets a copy's path."""

    __slots__ = ("__weakref__",)

    @classmethod
    def temporary(cls, name: str, content: bytes) -> Self:
        """Writes a copy, which is deleted with the last reference to its path."""
        folder = tempfile.mkdtemp(prefix="omni-input-")
        path = cls(Path(folder, Path(name).name))
        weakref.finalize(path, shutil.rmtree, folder, True)
        Path(path).write_bytes(content)
        return path


def encode(value: object, apart_from: float = math.inf) -> tuple[bytes, list[Buffer]]:
    """Returns the message, and the buffers of `apart_from` bytes or more, which it leaves out.

    Those buffers may share memory with the value. Tensors arrive on the CPU.
    """
    encoder = _Encoder(apart_from)
    text = json.dumps(encoder.encode(value), separators=(",", ":")).encode()
    return b"".join([_JSON_LENGTH.pack(len(text)), text, encoder.inline]), encoder.apart


def decode(message: bytes, apart: Sequence[Buffer] = ()) -> Any:
    """Returns the value. Its arrays and tensors use the memory of the buffers in `apart`."""
    try:
        end = _JSON_LENGTH.size + _JSON_LENGTH.unpack_from(message)[0]
        tree = json.loads(message[_JSON_LENGTH.size : end])
        return _Decoder(np.frombuffer(message, np.uint8)[end:], apart).decode(tree)
    except (struct.error, ValueError, TypeError, LookupError) as error:
        raise OmniError(
            f"A message from another process cannot be read ({summarize(error)}). Install the "
            "same packages on every machine, and keep others off their network."
        ) from error


def tensor_bytes(tensor: torch.Tensor) -> Buffer:
    """Returns a tensor's elements as raw bytes on the CPU, without a copy if it can."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, which `view` would refuse.
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()


def tensor_from_bytes(raw: Buffer, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Undoes `tensor_bytes`. The tensor uses the memory of `raw`."""
    if not len(raw):
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(raw).view(dtype).view(shape)


class _Encoder:
    """Turns a value into a tree for JSON, and collects the buffers that the tree refers to."""

    def __init__(self, apart_from: float) -> None:
        self.inline = bytearray()
        self.apart: list[Buffer] = []
        self._apart_from = apart_from

    def encode(self, value: Any) -> object:
        if type(value) in _JSON_SCALARS:  # Most values are, and the cases below are slow to try.
            return value
        match value:
            case CarriedFile():
                return ["file", Path(value).name, self._buffer(Path(value).read_bytes())]
            case Enum():
                return ["enum", _name_of(type(value)), value.name]
            case np.generic():
                return ["scalar", self.encode(np.asarray(value))]
            case None | bool() | int() | float() | str():
                return value
            case Real():  # Such as the fractions in a picture's metadata.
                return float(value)
            case tuple() if hasattr(value, "_fields"):
                return ["namedtuple", _name_of(type(value)), self._each(value)]
            case list() | tuple() | set() | frozenset() if type(value) in _COLLECTIONS.values():
                return [type(value).__name__, self._each(value)]
            case OrderedDict():  # The outputs of diffusers' and transformers' models.
                return ["ordered", _name_of(type(value)), self._pairs(value.items())]
            case Mapping():
                return ["dict", self._pairs(value.items())]
            case bytes() | bytearray() | memoryview():
                return ["bytes", self._buffer(bytes(value))]
            case io.BytesIO():
                return ["stream", self._buffer(value.getvalue()), value.tell()]
            case PurePath():
                return ["path", str(value)]
            case np.ndarray() if value.dtype.kind not in "OV":
                raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
                return ["array", value.dtype.str, value.shape, self._buffer(raw)]
            case torch.Tensor():
                return ["tensor", str(value.dtype), value.shape, self._buffer(tensor_bytes(value))]
            case torch.dtype():
                return ["dtype", str(value)]
            case Image():
                info, mode, size, palette, pixels = Image.__getstate__(value)
                return ["image", self._each([info, mode, size, bytes(palette or ()), pixels])]
            case type() if issubclass(value, Chunk):
                return ["kind", _name_of(value)]
            case _ if _is_record(type(value)):
                record: Any = value
                values = [getattr(record, field.name) for field in fields(record)]
                return ["record", _name_of(type(value)), self._each(values)]
        raise NotDataError(f"a {type(value).__name__} is not plain data")

    def _each(self, values: Iterable[object]) -> list[object]:
        return [self.encode(value) for value in values]

    def _pairs(self, pairs: Iterable[tuple[object, object]]) -> list[object]:
        return [self._each(pair) for pair in pairs]

    def _buffer(self, content: bytes | Buffer) -> int | list[int]:
        """Stores a buffer, and returns its index among those sent apart, or its inline bounds."""
        if len(content) >= self._apart_from:
            self.apart.append(np.frombuffer(content, np.uint8))
            return len(self.apart) - 1
        start = len(self.inline)
        self.inline += memoryview(content)  # type: ignore[arg-type]
        return [start, len(self.inline)]


class _Decoder:
    """Rebuilds a value from the tree and the buffers of an `_Encoder`."""

    def __init__(self, inline: Buffer, apart: Sequence[Buffer]) -> None:
        self._inline = inline
        self._apart = apart

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        match node:
            case [tag, items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._each(items))
            case ["record", name, values]:
                record_class = _class_named(name, object)
                if _is_record(record_class):
                    return _rebuild_record(record_class, self._each(values))
            case ["dict", pairs]:
                return dict(map(self._each, pairs))
            case ["namedtuple", name, items]:
                return tuple.__new__(_class_named(name, tuple), self._each(items))
            case ["ordered", name, pairs]:
                ordered = OrderedDict.__new__(_class_named(name, OrderedDict))
                for key, value in map(self._each, pairs):
                    ordered[key] = value
                return ordered
            case ["array", dtype, shape, place]:  # numpy refuses to view bytes as objects.
                return self._buffer(place).view(np.dtype(dtype)).reshape(shape)
            case ["scalar", array]:
                return self.decode(array)[()]
            case ["tensor", dtype, shape, place]:
                return tensor_from_bytes(self._buffer(place), _DTYPES[dtype], shape)
            case ["dtype", name]:
                return _DTYPES[name]
            case ["image", state]:
                image = Image()
                image.__setstate__(self._each(state))
                return image
            case ["bytes", place]:
                return self._buffer(place).tobytes()
            case ["stream", place, position]:
                stream = io.BytesIO(self._buffer(place).tobytes())
                stream.seek(position)
                return stream
            case ["path", path]:
                return Path(path)
            case ["file", name, place]:
                return CarriedFile.temporary(name, self._buffer(place).tobytes())
            case ["enum", name, member]:
                return _class_named(name, Enum)[member]
            case ["kind", name]:
                return _class_named(name, Chunk)
        raise ValueError(f"{node[:2]!r:.100} is not plain data")

    def _each(self, nodes: Iterable[object]) -> list[Any]:
        return [self.decode(node) for node in nodes]

    def _buffer(self, place: int | list[int]) -> Buffer:
        if isinstance(place, int):
            return self._apart[place]
        start, end = place
        return self._inline[start:end].copy()  # So that it is aligned, and can be written to.


def _is_record(cls: type) -> bool:
    """Returns whether it is a dataclass that does nothing when it is called or dropped."""
    for base in cls.__mro__:
        if "__call__" in vars(base) or "__del__" in vars(base):
            return False
    return is_dataclass(cls)


def _rebuild_record(record_class: Any, values: Sequence[object]) -> object:
    record = object.__new__(record_class)
    for field, value in zip(fields(record_class), values, strict=True):
        object.__setattr__(record, field.name, value)
    return record


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _class_named(name: str, base: type) -> Any:
    """Returns the subclass of `base` that a message names.

    Importing runs code, so only omni and the packages that add stages to it are imported.
    """
    module, _, qualified_name = str(name).partition(":")
    may_import = module not in sys.modules and "__main__" not in module
    if may_import and _top_package(module) in _packages_with_stages():
        import_module(module)
    named: object = sys.modules.get(module)
    for attribute in qualified_name.split("."):
        named = getattr(named, "__dict__", {}).get(attribute)
    if not (isinstance(named, type) and issubclass(named, base)):
        raise ValueError(f"this process has no {base.__name__} class named {name!r:.200}")
    return named


def _packages_with_stages() -> set[str]:
    """Returns the packages that hold a stage: a plugin's, a family's or a backend's."""
    references = [entry.value for entry in metadata.entry_points(group="omni.stages")]
    for family in installed_families():
        references += family.record.stages.values()
    for backend in discover(Host()):
        if backend.record is not None:
            references += backend.record.stages.values()
    return {"omni_core", *map(_top_package, references)}


def _top_package(reference: str) -> str:
    return reference.partition(":")[0].partition(".")[0]
