"""Reads which IP-Adapters and textual inversions a setting names. It needs no model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omni_core.config.table import SettingError, plain
from omni_core.config.validation import Form, builtin, must_be
from omni_core.plugin.errors import InputError

MAX_IP_ADAPTERS = 8
MAX_IP_ADAPTER_SCALE = 100
MAX_TEXTUAL_INVERSIONS = 256
_MAX_SCALE_DEPTH = 3  # As in {"up": {"block_0": [0, 1, 0]}}.

IpAdapterScale = float | dict[str, Any]
"""One number, or for a UNet a number for each block, as in {"up": {"block_0": [0, 1, 0]}}."""


@dataclass(frozen=True)
class IpAdapter:
    """An IpAdapter names one adapter's file, and how strongly its picture guides the result."""

    path: str
    """A local file, or one on the hub as OWNER/REPOSITORY/PATH."""
    scale: IpAdapterScale = 1.0


@dataclass(frozen=True)
class TextualInversion:
    """A TextualInversion names one learned embedding, and the word that calls it up."""

    path: str
    """A local file or folder, a Hugging Face id, or a file on the hub."""
    token: str | None = None
    """None leaves it to the file."""


class _IpAdapterForm(Form):
    path: object = None
    scale: object = 1.0


class _TextualInversionForm(Form):
    path: object = None
    token: str | None = must_be("a word such as <cat-toy>", pattern=r"\S", max_length=200)


def parse_ip_adapters(value: object) -> tuple[IpAdapter, ...]:
    """Returns the IP-Adapters that a path, a mapping or a list of them names. False names none."""
    adapters = []
    for mapping in _mappings(value, "ip_adapter", MAX_IP_ADAPTERS):
        form = _IpAdapterForm.parse(mapping, "IP-Adapter key", "An IP-Adapter's")
        adapters.append(IpAdapter(_path(form.path, "ip_adapter"), _scale(form.scale)))
    return tuple(adapters)


def with_ip_adapter_scales(adapters: Sequence[IpAdapter], value: object) -> tuple[IpAdapter, ...]:
    """Returns the adapters with `ip_adapter_scale`, which is one for all or one for each."""
    value = builtin(value)
    scales = value if isinstance(value, list) else [value]
    if not adapters or len(scales) not in (1, len(adapters)):
        raise SettingError(
            f"There are {len(scales)} `ip_adapter_scale` values for {len(adapters)} IP-Adapters. "
            "Give one for all or one for each.",
            "ip_adapter_scale",
        )
    if len(scales) == 1:
        scales = scales * len(adapters)
    pairs = zip(adapters, scales, strict=True)
    return tuple(replace(adapter, scale=_scale(scale)) for adapter, scale in pairs)


def parse_textual_inversions(value: object) -> tuple[TextualInversion, ...]:
    """Returns the embeddings that a path, a mapping or a list of them names. False names none."""
    inversions = []
    for mapping in _mappings(value, "textual_inversion", MAX_TEXTUAL_INVERSIONS):
        form = _TextualInversionForm.parse(
            mapping, "textual inversion key", "A textual inversion's"
        )
        inversions.append(TextualInversion(_path(form.path, "textual_inversion"), form.token))
    return tuple(inversions)


def _mappings(value: object, setting: str, limit: int) -> list[Mapping[str, Any]]:
    """Returns each item of a setting as a mapping. A lone path becomes its `path`."""
    if value is False:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > limit:
        raise InputError(f"`{setting}` names {len(items)} files. Give at most {limit}.")
    return [item if isinstance(item, Mapping) else {"path": item} for item in items]


def _path(value: object, setting: str) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path:
        raise InputError(
            f"`{setting}` must be a path, a mapping with `path`, or a list of them. Its path is "
            f"{value!r:.200}."
        )
    return path


def _scale(value: Any) -> IpAdapterScale:
    if isinstance(value, list) or not _holds_only_scales(value):
        raise SettingError(
            f"An IP-Adapter's scale must be a number from -{MAX_IP_ADAPTER_SCALE} to "
            f'{MAX_IP_ADAPTER_SCALE}, or such numbers by block, as in {{"up": {{"block_0": '
            f"[0, 1, 0]}}}}, not {value!r:.200}.",
            "scale",
        )
    return dict(plain(value)) if isinstance(value, dict) else float(value)


def _holds_only_scales(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < _MAX_SCALE_DEPTH and all(_holds_only_scales(x, depth + 1) for x in items)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) <= MAX_IP_ADAPTER_SCALE
