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
from omni_core.plugin.errors import summarize

Buffer = NDArray[np.uint8]

_JSON_LENGTH = struct.Struct("<Q")
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class NotDataError(InputError):
    """A value, such as a function or an open file, has no form in this format."""


class CarriedFile(str):
    """The path of a file whose content is sent with it. The receiver gets the path of a copy."""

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
    """The message, and the buffers of `apart_from` bytes or more, which it leaves out.

    Those buffers may share memory with the value. Tensors arrive on the CPU.
    """
    encoder = _Encoder(apart_from)
    text = json.dumps(encoder.encode(value), separators=(",", ":")).encode()
    return b"".join([_JSON_LENGTH.pack(len(text)), text, encoder.inline]), encoder.apart


def decode(message: bytes, apart: Sequence[Buffer] = ()) -> Any:
    """The value. Its arrays and tensors use the memory of the buffers in `apart`."""
    try:
        end = _JSON_LENGTH.size + _JSON_LENGTH.unpack_from(message)[0]
        tree = json.loads(message[_JSON_LENGTH.size : end])
        return _Decoder(np.frombuffer(message, np.uint8)[end:], apart).decode(tree)
    except (struct.error, ValueError, TypeError, LookupError) as error:
        raise OmniError(
            f"A message from another process cannot be read ({summarize(error)}). Install the "
            "same packages on every machine, and keep others off their network."
        ) from error


class _Encoder:
    def __init__(self, apart_from: float) -> None:
        self.inline = bytearray()
        self.apart: list[Buffer] = []
        self._apart_from = apart_from

    def encode(self, value: Any) -> object:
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
                flat = value.detach().cpu().resolve_conj().contiguous().view(-1)
                raw = flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()
                return ["tensor", str(value.dtype), value.shape, self._buffer(raw)]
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
        """Its index among those that are sent apart, or else its bounds within the message."""
        if len(content) >= self._apart_from:
            self.apart.append(np.frombuffer(content, np.uint8))
            return len(self.apart) - 1
        start = len(self.inline)
        self.inline += memoryview(content)  # type: ignore[arg-type]
        return [start, len(self.inline)]


class _Decoder:
    def __init__(self, inline: Buffer, apart: Sequence[Buffer]) -> None:
        self._inline, self._apart = inline, apart

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        match node:
            case [tag, items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._each(items))
            case ["record", name, values] if _is_record(kind := _class_named(name, object)):
                record = object.__new__(kind)
                for field, value in zip(fields(kind), self._each(values), strict=True):
                    object.__setattr__(record, field.name, value)
                return record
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
            case ["tensor", dtype, shape, _] if not math.prod(shape):
                return torch.empty(shape, dtype=_DTYPES[dtype])
            case ["tensor", dtype, shape, place]:
                return torch.from_numpy(self._buffer(place)).view(_DTYPES[dtype]).view(shape)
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


def _is_record(kind: type) -> bool:
    """A dataclass that does nothing when it is passed as a callback, or when it is dropped."""
    acts = any(name in vars(base) for base in kind.__mro__ for name in ("__call__", "__del__"))
    return is_dataclass(kind) and not acts


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str, base: type) -> Any:
    """Importing runs code, so only omni and the packages that add stages to it are imported."""
    module, _, qualified_name = str(name).partition(":")
    if module not in sys.modules and "__main__" not in module:
        plugins = metadata.entry_points(group="omni.stages")
        packages = {"omni_core", *(plugin.module.partition(".")[0] for plugin in plugins)}
        if module.partition(".")[0] in packages:
            import_module(module)
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"this process has no {base.__name__} class named {name!r:.200}")
    return found
