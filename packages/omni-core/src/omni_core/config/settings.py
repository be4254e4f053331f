"""Turns every spelling of a setting into one immutable value that knows where it came from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from omni_core.plugin import Default, InputError
from omni_core.plugin.errors import unknown

DTYPES = ("float32", "bfloat16", "float16")
_TYPES = {
    "platform": str,
    "dtype": str,
    "attention": str,
    "graph_capture": bool,
    "trust_remote_code": bool,
    "allow_pickle": bool,
}
_ARGUMENT = "an argument"
_BY_PLATFORM = ("dtype", "graph_capture")
_VARIABLES = {"platform": "OMNI_PLATFORM", "graph_capture": "OMNI_GRAPH_CAPTURE"}
_SWITCHES = {"0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True, kw_only=True)
class Settings:
    platform: str | None = None
    dtype: str = "float32"
    attention: str | None = None
    graph_capture: bool = False
    trust_remote_code: bool = False
    allow_pickle: bool = False
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where each value that is not the core's default came from."""

    def was_argument(self, name: str) -> bool:
        return self.sources.get(name) == _ARGUMENT

    def was_given(self, name: str) -> bool:
        return self.sources.get(name) in (_ARGUMENT, _VARIABLES.get(name, _ARGUMENT))


def resolve(
    arguments: Mapping[str, object], defaults: Mapping[str, Default] | None = None
) -> Settings:
    """Low to high: the core, the backend's defaults, the environment, arguments."""
    # A backend may carry defaults for settings that only a newer core has.
    offered = {name: default for name, default in (defaults or {}).items() if name in _BY_PLATFORM}
    layers: list[tuple[str, object, str]] = [
        *((name, d.value, f"the platform's default: {d.reason}") for name, d in offered.items()),
        *((name, _variable(variable), variable) for name, variable in _VARIABLES.items()),
        *((name, value, _ARGUMENT) for name, value in arguments.items()),
    ]
    values: dict[str, Any] = {}
    sources = {}
    for name, value, source in layers:
        if name not in _TYPES:
            raise unknown("setting", name, _TYPES)
        if value is not None:
            values[name], sources[name] = _clean(name, value), source
    return Settings(**values, sources=MappingProxyType(sources))


def requested_platform(argument: str | None) -> str | None:
    """The platform alone, which must be known before its defaults are."""
    name = _variable(_VARIABLES["platform"]) if argument is None else argument
    return None if name is None else str(_clean("platform", name))


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _clean(name: str, value: object) -> object:
    if name == "dtype":
        value = str(value).removeprefix("torch.")
        if value not in DTYPES:
            raise unknown("dtype", value, DTYPES)
    if name == "graph_capture" and isinstance(value, str):
        if value.lower() not in _SWITCHES:
            raise InputError(f"{_VARIABLES[name]} (`{name}`) must be 0 or 1, not {value!r}.")
        value = _SWITCHES[value.lower()]
    if not isinstance(value, _TYPES[name]):
        raise InputError(f"`{name}` must be a {_TYPES[name].__name__}, not {value!r}.")
    return value
