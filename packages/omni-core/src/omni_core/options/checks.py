"""Checks what can be known about a request without a model, so that refusals are quick."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.plugin import InputError

_SIZE = re.compile(r"\s*(\d{1,9})\s*[xX\u00d7*]\s*(\d{1,9})\s*")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Returns a value as an `int`, and raises `InputError` unless it is one within these bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"`{name}` must be a whole number from {low} to {high}, not {value!r}.")
    return int(value)


def text(name: str, value: object) -> str:
    """Returns a value, and raises `InputError` unless it is text that would fit in a prompt."""
    if not isinstance(value, str):
        raise InputError(f"`{name}` must be text, not a {type(value).__name__}.")
    if len(value) > MAX_TEXT_LENGTH:
        raise InputError(f"`{name}` has {len(value)} characters. Shorten it to {MAX_TEXT_LENGTH}.")
    return value


def clean_options(requested: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a request's options with one spelling each, and without those that are None.

    The common diffusion options are validated here too, since memory is planned from them before
    any stage has loaded.
    """
    options = {name: value for name, value in requested.items() if value is not None}
    if "max_completion_tokens" in options:
        _respell(options, "max_completion_tokens", max_tokens=options["max_completion_tokens"])
    if "size" in options:
        width, height = _parse_size(options["size"])
        _respell(options, "size", width=width, height=height)
    if common := options.keys() & DiffusionOptions.declared():
        DiffusionOptions.parse_known(options)
        for name in common:
            if isinstance(options[name], Integral) and not isinstance(options[name], bool):
                options[name] = int(options[name])  # NumPy's integers cannot be stored as JSON.
    return options


def _respell(options: dict[str, Any], spelling: str, **equivalents: object) -> None:
    del options[spelling]
    for name, value in equivalents.items():
        if options.setdefault(name, value) != value:
            raise InputError(f"`{spelling}` and `{name}` disagree. Give only one of them.")


def _parse_size(size: object) -> tuple[int, int]:
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise InputError(f"`size` must be WIDTHxHEIGHT, such as 512x512, not {size!r}.")
    return int(match[1]), int(match[2])
