"""Reads what safetensors files say about their tensors, without reading any values."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from omni_core.plugin.errors import InputError


class TensorHeader(NamedTuple):
    """A TensorHeader describes one tensor in a safetensors file."""

    file: Path
    dtype: str
    """As safetensors spells it, such as "BF16"."""
    numel: int


def read_headers(files: Iterable[Path]) -> dict[str, TensorHeader]:
    """Returns the header of every tensor in these files, by its name."""
    headers = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                tensor = opened.get_slice(name)
                headers[name] = TensorHeader(
                    file, tensor.get_dtype(), math.prod(tensor.get_shape())
                )
    return headers


def check_whole(file: Path) -> None:
    """Refuses a safetensors file that is truncated or damaged."""
    try:
        with safe_open(file, "pt"):
            pass
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{file} is truncated or damaged ({error}). Delete {file.resolve()}, and download or "
            "copy it again."
        ) from error
