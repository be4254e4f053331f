"""Which LoRA files a request names, checked without a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from omni_core.plugin.errors import InputError, unknown

MAX_STACKED = 16
MAX_SCALE = 1000
_STEMS = ("adapter_model", "pytorch_lora_weights")


@dataclass(frozen=True)
class Lora:
    path: str
    scale: float = 1.0
    name: str | None = None
    component: str | None = None  # Takes the denoiser's keys, and the keys that name no component.


def parse_loras(value: object) -> tuple[Lora, ...]:
    items = value if isinstance(value, list | tuple) else [] if value is False else [value]
    if len(items) > MAX_STACKED:
        raise InputError(f"{len(items)} LoRAs are stacked. Give at most {MAX_STACKED}.")
    return tuple(map(_parse, items))


def _parse(item: object) -> Lora:
    item = vars(item) if isinstance(item, Lora) else item
    given: Mapping[str, Any] = item if isinstance(item, Mapping) else {"path": item}
    known = [field.name for field in fields(Lora)]
    for key, value in given.items():
        if key not in known:
            raise unknown("LoRA key", key, known)
        if key in ("name", "component") and not isinstance(value, str | None):
            raise InputError(f"A LoRA's `{key}` must be text, not {value!r}.")
    path, scale = given.get("path"), given.get("scale", 1.0)
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(path, str) or not path:
        raise InputError(f"A LoRA must be a path, or a mapping with `path`, not {item!r:.200}.")
    number = isinstance(scale, Real) and not isinstance(scale, bool)
    if not (number and abs(scale) <= MAX_SCALE):
        raise InputError(
            f"A LoRA's `scale` must be a number from -{MAX_SCALE} to {MAX_SCALE}, not {scale!r}."
        )
    return Lora(path, float(scale), given.get("name"), given.get("component"))


def locate(lora: Lora) -> Path:
    """The file that holds the weights."""
    try:
        path = Path(lora.path).expanduser()
        if path.is_file():
            return path
        files = sorted(file for file in path.iterdir() if file.is_file())
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot open the LoRA {lora.path!r} ({getattr(error, 'strerror', error)}). Give a "
            "local file or folder; fetch one from Hugging Face with `hf download` first."
        ) from None
    safe = [file for file in files if file.suffix == ".safetensors"]
    found = safe or [file for file in files if file.stem in _STEMS and file.suffix == ".bin"]
    found = [file for file in found if file.stem in _STEMS] or found
    if len(found) != 1:
        names = ", ".join(file.name for file in found[:5]) or "no .safetensors file"
        raise InputError(f"The LoRA folder {path} holds {names}. Give the path of one LoRA file.")
    return found[0]


def locate_config(lora: Lora) -> Path | None:
    """PEFT's configuration. A file of another name may lie beside an unrelated one."""
    file = locate(lora)
    config = file.with_name("adapter_config.json")
    belongs = file.stem == "adapter_model" or file != Path(lora.path).expanduser()
    return config if belongs and config.is_file() else None
