"""Reads which LoRA files a setting or a request names. It needs no model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from omni_core.config.table import SettingError
from omni_core.config.validation import Form, must_be
from omni_core.plugin.errors import InputError

MAX_STACKED = 16
MAX_SCALE = 1000
_USUAL_STEMS = ("adapter_model", "pytorch_lora_weights")
_MAX_FILES_LISTED = 5


@dataclass(frozen=True)
class Lora:
    """A Lora names one adapter's file or folder, and how strongly it applies."""

    path: str
    scale: float = 1.0
    name: str | None = None
    component: str | None = None
    """The component that takes the denoiser's keys, and the keys that name no component."""


class _LoraForm(Form):
    path: object = None  # Its error shows the whole LoRA, so `_parse` checks it.
    scale: float = must_be(
        f"a number from -{MAX_SCALE} to {MAX_SCALE}", 1.0, ge=-MAX_SCALE, le=MAX_SCALE
    )
    name: str | None = must_be("text")
    component: str | None = must_be("text")


def parse_loras(value: object) -> tuple[Lora, ...]:
    """Returns the LoRAs that a path, a mapping or a list of them names. False names none."""
    if value is False:
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_STACKED:
        raise InputError(f"{len(items)} LoRAs are stacked. Give at most {MAX_STACKED}.")
    return tuple(map(_parse, items))


def with_scales(loras: tuple[Lora, ...], lora_scale: object) -> tuple[Lora, ...]:
    """Returns the LoRAs with vLLM-Omni's `lora_scale`, which is one for all or one for each."""
    scales = list(lora_scale) if isinstance(lora_scale, list | tuple) else [lora_scale]
    is_scaled_already = any(lora.scale != 1 for lora in loras)
    if not loras or len(scales) not in (1, len(loras)) or is_scaled_already:
        raise SettingError(
            f"There are {len(scales)} `lora_scale` values for {len(loras)} LoRAs. Give one for "
            "all or one for each, and no other scale.",
            "lora_scale",
        )
    if len(scales) == 1:
        scales *= len(loras)
    pairs = zip(loras, scales, strict=True)
    return tuple(_parse(vars(lora) | {"scale": scale}) for lora, scale in pairs)


def _parse(item: object) -> Lora:
    if isinstance(item, Lora):
        item = vars(item)
    mapping = item if isinstance(item, Mapping) else {"path": item}
    form = _LoraForm.parse(mapping, "LoRA key", "A LoRA's")
    path = os.fspath(form.path) if isinstance(form.path, os.PathLike) else form.path
    if not isinstance(path, str) or not path:
        raise InputError(f"A LoRA must be a path, or a mapping with `path`, not {item!r:.200}.")
    return Lora(path, form.scale, form.name, form.component)


def locate(lora: Lora) -> Path:
    """Returns the file that holds a LoRA's weights."""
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
    candidates = [file for file in files if file.suffix == ".safetensors"]
    if not candidates:
        candidates = [file for file in files if file.stem in _USUAL_STEMS and file.suffix == ".bin"]
    candidates = [file for file in candidates if file.stem in _USUAL_STEMS] or candidates
    if len(candidates) != 1:
        names = ", ".join(file.name for file in candidates[:_MAX_FILES_LISTED])
        raise InputError(
            f"The LoRA folder {path} holds {names or 'no .safetensors file'}. Give the path of one "
            "LoRA file."
        )
    return candidates[0]


def locate_config(lora: Lora) -> Path | None:
    """Returns PEFT's configuration file for a LoRA, if it has one.

    A LoRA that is given as a file with another name than PEFT's may lie beside an unrelated one.
    """
    file = locate(lora)
    config = file.with_name("adapter_config.json")
    was_given_as_folder = file != Path(lora.path).expanduser()
    belongs = file.stem == "adapter_model" or was_given_as_folder
    return config if belongs and config.is_file() else None
