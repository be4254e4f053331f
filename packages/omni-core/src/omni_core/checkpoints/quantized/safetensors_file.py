"""Reads the table of tensors in a safetensors file, whose values it then maps."""

import json
import struct
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from omni_core.api import InputError
from omni_core.checkpoints.headers import check_whole
from omni_core.checkpoints.quantized.mapping import MappedFile
from omni_core.checkpoints.quantized.stored import StoredTensor

_HEADER_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class SafetensorsFiles(NamedTuple):
    """SafetensorsFiles are the tensors and the metadata of a file, or of a model's shards."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def read_safetensors(paths: list[Path]) -> SafetensorsFiles:
    """Reads the files' headers, and refuses a damaged one. It reads no weights."""
    files = SafetensorsFiles({}, {})
    for path in paths:
        check_whole(path)  # After this, the header can be trusted.
        file = MappedFile(path)
        data_start = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(file.bytes)[0]
        header = json.loads(file.bytes[_HEADER_LENGTH.size : data_start])
        files.metadata.update(header.pop("__metadata__", None) or {})
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise InputError(
                    f"{path} stores {name} as {entry['dtype']}, which omni does not read. Choose "
                    "a file in FP8 (E4M3), NVFP4 or GGUF, or an unquantized one."
                )
            dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
            read = partial(file.tensor, data_start + entry["data_offsets"][0], dtype, shape)
            files.tensors[name] = StoredTensor(shape, read, dtype=dtype)
    return files
