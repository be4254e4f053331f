"""Checks what can be known about a request without a model, so that refusals are quick."""

import re
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from omni_core.plugin import InputError

MAX_SAMPLES = 1024
MAX_SEED = 2**63 - 1
MAX_SIDE = 8192
MAX_PROMPT = 100_000
_COUNTS = {
    "num_inference_steps": 10_000,
    "num_frames": 10_000,
    "width": MAX_SIDE,
    "height": MAX_SIDE,
}
_NUMBERS = ("guidance_scale", "true_cfg_scale", "strength", "fps", "flow_shift")
_LARGEST: Any = sys.float_info.max  # `isfinite` raises for a larger integer.
_TEXTS = ("negative_prompt", "scheduler")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"`{name}` must be a whole number from {low} to {high}, not {value!r}.")
    return int(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"`{name}` must be text, not a {type(value).__name__}.")
    if len(value) > MAX_PROMPT:
        raise InputError(f"`{name}` has {len(value)} characters. Shorten it to {MAX_PROMPT}.")
    return value


def clean_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the options that are None, and gives each of the others one spelling."""
    options = {name: value for name, value in given.items() if value is not None}
    if (most := options.pop("max_completion_tokens", None)) is not None and (
        options.setdefault("max_tokens", most) != most
    ):
        raise InputError(
            "`max_tokens` and `max_completion_tokens` disagree. Give only one of them."
        )
    if "size" in options:
        size = options.pop("size")
        match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7*]\s*(\d{1,9})\s*", str(size))
        if not match:
            raise InputError(f"`size` must be WIDTHxHEIGHT, such as 512x512, not {size!r}.")
        for name, side in zip(("width", "height"), map(int, match.groups()), strict=True):
            if options.setdefault(name, side) != side:
                raise InputError(f"`size` and `{name}` disagree. Give only one of them.")
    for name, value in options.items():
        if name in _COUNTS:
            options[name] = whole_number(name, value, 1, _COUNTS[name])
        elif name in _TEXTS:
            text(name, value)
        elif name in _NUMBERS and not (isinstance(value, Real) and abs(value) <= _LARGEST):
            raise InputError(f"`{name}` must be a finite number, not {value!r}.")
    if not 0.01 <= options.get("fps", 1) <= 1000:
        raise InputError(f"`fps` must be from 0.01 to 1000, not {options['fps']!r}.")
    return options
