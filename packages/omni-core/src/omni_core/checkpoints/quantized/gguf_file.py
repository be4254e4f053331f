"""Reads the metadata and the table of tensors in a GGUF file, and refuses a damaged one.

The `gguf` package's reader takes seconds over a vocabulary, and believes any count that it reads.
"""

import math
import struct
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import torch

from omni_core.api import GgufFormat, InputError, QuantizedWeight
from omni_core.checkpoints.quantized.find import GGUF_MAGIC, split_parts
from omni_core.checkpoints.quantized.mapping import MappedFile, damaged
from omni_core.checkpoints.quantized.stored import StoredTensor

_VERSIONS = (2, 3)
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_NUMBER_CODES |= {10: "Q", 11: "q", 12: "d"}
_PLAIN_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_LENGTH = struct.Struct("<Q")
# Each of these is far above what any model has, and keeps a wrong count from filling the memory.
_MAX_ENTRIES = 2**17
_MAX_ARRAY_LENGTH = 2**22
_MAX_STRING_BYTES = 2**26
_MAX_DIMENSIONS = 8
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
"""ComfyUI-GGUF reshapes a tensor whose rows are no whole blocks, and keeps its shape here."""


@dataclass(frozen=True)
class GgufFile:
    """A GgufFile is the header of a GGUF model, with the tensors of all its parts."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def architecture(self) -> str:
        """The kind of model that it says it is. stable-diffusion.cpp's files do not say."""
        return str(self.metadata.get("general.architecture", ""))


def read_gguf(path: Path) -> GgufFile:
    """Reads a model's header, given its only file or its first part. It reads no weights."""
    first, *others = [_read_part(path.with_name(name)) for name in split_parts(path.name)]
    part_count = first.metadata.get("split.count") or 1
    if part_count != len(others) + 1:
        raise InputError(
            f"{path} is one of a model's {part_count} parts, and its name does not say so. Give "
            "the parts their own names, which end as in -00001-of-00003.gguf."
        )
    for number, part in enumerate(others, 1):
        is_repeated = not first.tensors.keys().isdisjoint(part.tensors)
        if is_repeated or part.metadata.get("split.no") != number:
            raise damaged(part.path, f"it is not part {number + 1} of {first.path.name}")
        first.tensors.update(part.tensors)
    return first


class _Cursor:
    """Reads the values of a header in turn, and never past the end of the file."""

    def __init__(self, file: MappedFile) -> None:
        self._file = file
        self.offset = len(GGUF_MAGIC)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._file.bytes, self.offset)
        self.offset += layout.size
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str, what: str, limit: int) -> int:
        count: int = self.number(code)
        if count > limit:
            raise damaged(self._file.path, f"it claims {count:,} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop calls no method of ours.
        data, offset, strings = self._file.bytes, self.offset, []
        for _ in range(count):
            (length,) = _LENGTH.unpack_from(data, offset)
            if length > _MAX_STRING_BYTES:
                raise damaged(self._file.path, f"it claims a string of {length:,} bytes")
            offset += _LENGTH.size + length
            strings.append(data[offset - length : offset].decode(errors="replace"))
        if offset > len(data):
            raise struct.error
        self.offset = offset
        return strings

    def value(self) -> Any:
        value_type = self.number("I")
        if value_type != gguf.GGUFValueType.ARRAY:
            return self._values(value_type, 1)[0]
        item_type = self.number("I")
        return self._values(item_type, self.count("Q", "items in an array", _MAX_ARRAY_LENGTH))

    def _values(self, value_type: int, count: int) -> list[Any]:
        if value_type == gguf.GGUFValueType.STRING:
            return self.strings(count)
        if value_type not in _NUMBER_CODES:
            raise damaged(self._file.path, f"its metadata has a value of type {value_type}")
        return list(self.numbers(_NUMBER_CODES[value_type], count))


def _read_part(path: Path) -> GgufFile:
    file = MappedFile(path)
    _check_magic(file)
    cursor = _Cursor(file)
    try:
        _check_version(path, cursor.number("I"))
        tensor_count = cursor.count("Q", "tensors", _MAX_ENTRIES)
        key_count = cursor.count("Q", "metadata keys", _MAX_ENTRIES)
        metadata = {cursor.strings(1)[0]: cursor.value() for _ in range(key_count)}
        table = []
        for _ in range(tensor_count):
            (name,) = cursor.strings(1)
            sizes = cursor.numbers("Q", cursor.count("I", "dimensions", _MAX_DIMENSIONS))
            table.append((name, sizes[::-1], cursor.number("I"), cursor.number("Q")))
    except struct.error:
        raise damaged(path, "it ends within its header") from None

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, f"its alignment is {alignment!r:.20}")
    data_start = cursor.offset + -cursor.offset % alignment
    part = GgufFile(path, metadata, {})
    previous_end = data_start
    for name, shape, type_id, offset in sorted(table, key=lambda entry: entry[-1]):
        type_name = _type_name(path, name, type_id)
        start = data_start + offset
        if name in part.tensors or start < previous_end or offset % alignment:
            raise damaged(path, f"its tensor {name:.80} is repeated or out of place")
        previous_end = start + _byte_count(path, name, shape, type_name)
        if previous_end > len(file.bytes):
            raise damaged(path, f"it has {len(file.bytes):,} bytes, and {name:.80} lies past them")
        stored = _stored_tensor(file, start, shape, type_name)
        original = metadata.get(_ORIGINAL_SHAPE + name)
        part.tensors[name] = _reshaped(path, name, stored, original) if original else stored
    return part


def _check_magic(file: MappedFile) -> None:
    start = file.bytes[:32]
    if start.startswith(GGUF_MAGIC):
        return
    remedy = "Check that it is the right file, and download or copy it again"
    if start.startswith(b"version https://git-lfs"):
        remedy = "It is a Git LFS pointer, so run `git lfs pull`"
    elif start[8:9] == b"{":
        remedy = "It looks like safetensors, so give it that suffix"
    raise InputError(f"{file.path} is not a GGUF file: it starts with {start[:4]!r}. {remedy}.")


def _check_version(path: Path, version: int) -> None:
    if version in _VERSIONS:
        return
    if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
        raise InputError(f"{path} is a big-endian GGUF file. Use the little-endian one.")
    raise InputError(
        f"{path} is GGUF version {version}, and omni reads versions 2 and 3. Download it again, or "
        "convert the model again with llama.cpp."
    )


def _type_name(path: Path, name: str, type_id: int) -> str:
    try:
        return str(gguf.GGMLQuantizationType(type_id).name)
    except ValueError:
        raise _unreadable_type(path, name, str(type_id)) from None


def _byte_count(path: Path, name: str, shape: tuple[int, ...], type_name: str) -> int:
    """Returns the size of a tensor, after checking that it can be dequantized."""
    weights, size = GgufFormat(type_name).block_sizes()
    if 0 in shape or (shape[-1] if shape else 1) % weights:
        raise damaged(path, f"its {type_name} tensor {name:.80} has the shape {list(shape)}")
    if type_name not in _PLAIN_TYPES and not _can_dequantize(type_name):
        raise _unreadable_type(path, name, type_name)
    return math.prod(shape) // weights * size


@cache
def _can_dequantize(type_name: str) -> bool:
    block = torch.zeros(1, GgufFormat(type_name).block_sizes()[1], dtype=torch.uint8)
    try:
        gguf.dequantize(block.numpy(), gguf.GGMLQuantizationType[type_name])
    except NotImplementedError:
        return False
    return True


def _unreadable_type(path: Path, name: str, type_name: str) -> InputError:
    return InputError(
        f"{path} stores {name:.80} as type {type_name}, which the installed `gguf` package cannot "
        "dequantize. Upgrade it, or choose a file of another type, such as Q4_K_M."
    )


def _stored_tensor(
    file: MappedFile, offset: int, shape: tuple[int, ...], type_name: str
) -> StoredTensor:
    if type_name in _PLAIN_TYPES:
        dtype = _PLAIN_TYPES[type_name]
        return StoredTensor(shape, partial(file.tensor, offset, dtype, shape), dtype=dtype)
    weight_format = GgufFormat(type_name)
    matrix_shape = math.prod(shape[:-1]), shape[-1]

    def read() -> QuantizedWeight:
        blocks = file.tensor(offset, *weight_format.layout(*matrix_shape)["blocks"])
        return QuantizedWeight(weight_format, matrix_shape, {"blocks": blocks})

    matrix = StoredTensor(matrix_shape, read, weight_format)
    return matrix if shape == matrix_shape else matrix.reshaped(shape)


def _reshaped(path: Path, name: str, stored: StoredTensor, shape: Any) -> StoredTensor:
    is_shape = isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape)
    if not is_shape or math.prod(shape) != math.prod(stored.shape):
        raise damaged(path, f"its tensor {name:.80} cannot have had the shape {shape!r:.40}")
    return stored if tuple(shape) == stored.shape else stored.reshaped(tuple(shape))
