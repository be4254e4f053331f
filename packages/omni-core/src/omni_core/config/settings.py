"""Turns every spelling of a setting into one immutable value that knows where it came from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from omni_core.config import offload, tiling
from omni_core.config.cache import StepCache, check_options, parse_cache
from omni_core.config.lora import Lora, parse_loras
from omni_core.config.offload import Offload
from omni_core.config.tiling import Tiling
from omni_core.config.values import byte_count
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
_GROUPS = {
    "offload": offload.SPELLINGS,
    "vae_tiling": tiling.SPELLINGS,
    "max_memory": ("max_memory",),
    "lora": ("lora", "lora_path", "lora_scale"),
    "cache": ("cache", "cache_backend", "cache_config"),
}
SPELLINGS = (*_TYPES, *(name for group in _GROUPS.values() for name in group))
_ARGUMENT = "an argument"
_BY_PLATFORM = ("dtype", "graph_capture")
_VARIABLES = {
    "platform": "OMNI_PLATFORM",
    "graph_capture": "OMNI_GRAPH_CAPTURE",
    "offload": "OMNI_OFFLOAD",
    "max_memory": "OMNI_MAX_MEMORY",
}
_SWITCHES = {"0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True, kw_only=True)
class Settings:
    platform: str | None = None
    dtype: str = "float32"
    attention: str | None = None
    graph_capture: bool = False
    trust_remote_code: bool = False
    allow_pickle: bool = False
    offload: Offload = field(default_factory=Offload)
    vae_tiling: Tiling = field(default_factory=Tiling)
    max_memory: int | None = None
    lora: tuple[Lora, ...] = ()
    cache: StepCache | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where each value that is not the core's default came from."""

    def was_argument(self, name: str) -> bool:
        return self.sources.get(name) == _ARGUMENT

    def was_given(self, name: str) -> bool:
        return self.sources.get(name) in (_ARGUMENT, _VARIABLES.get(name, _ARGUMENT))


def resolve(
    arguments: Mapping[str, object],
    defaults: Mapping[str, Default] | None = None,
    *,
    command_line: bool = False,
) -> Settings:
    """Low to high: the core, the backend's defaults, the environment, arguments."""
    # A backend may carry defaults for settings that only a newer core has.
    offered = {name: default for name, default in (defaults or {}).items() if name in _BY_PLATFORM}
    layers: list[tuple[Mapping[str, object], str]] = [
        ({"offload": "auto"} if command_line else {}, "the command line's default"),
        *(({name: d.value}, f"the platform's default: {d.reason}") for name, d in offered.items()),
        *(({name: _variable(variable)}, variable) for name, variable in _VARIABLES.items()),
        (arguments, _ARGUMENT),
    ]
    settings = Settings()
    sources: dict[str, str] = {}
    for layer, source in layers:
        try:
            values = _read(layer, settings)
        except InputError as error:
            if source in _VARIABLES.values() and source not in str(error):
                raise InputError(f"{source} is wrong. {error}") from None
            raise
        settings = replace(settings, **values)
        sources |= dict.fromkeys(values, source)
    if settings.max_memory and "offload" not in sources:
        settings = replace(settings, offload=Offload(mode="auto"))
        sources["offload"] = "implied by max_memory"
    spelled = any(arguments.get(name) is not None for name in tiling.SPELLINGS[:2])
    if (settings.offload.mode == "auto" or settings.max_memory or command_line) and not spelled:
        settings = replace(settings, vae_tiling=replace(settings.vae_tiling, tiles=True))
        sources["vae_tiling"] = "the plan, as memory demands"
    return replace(settings, sources=MappingProxyType(sources))


def requested_platform(argument: str | None) -> str | None:
    """The platform alone, which must be known before its defaults are."""
    name = _variable(_VARIABLES["platform"]) if argument is None else argument
    return None if name is None else str(_clean("platform", name))


def _read(layer: Mapping[str, object], earlier: Settings) -> dict[str, Any]:
    """The settings that one layer gives, under their own names."""
    for name in layer.keys() - SPELLINGS:
        raise unknown("setting", name, SPELLINGS)
    given = {name: value for name, value in layer.items() if value is not None}
    values = {name: _clean(name, given[name]) for name in _TYPES if name in given}
    own = {key: {n: given[n] for n in group if n in given} for key, group in _GROUPS.items()}
    if value := offload.parse_offload(own["offload"]):
        values["offload"] = value
    if tiles := tiling.parse_tiling(own["vae_tiling"], earlier.vae_tiling):
        values["vae_tiling"] = tiles
    if own["max_memory"]:
        values["max_memory"] = byte_count("max_memory", given["max_memory"])
    if own["lora"]:
        values["lora"] = _loras(own["lora"])
    if own["cache"]:
        values["cache"] = parse_cache(
            _either(given, *_GROUPS["cache"][:2]), given.get("cache_config")
        )
        if isinstance(values["cache"], StepCache):
            check_options(values["cache"])
    return values


def _either(given: Mapping[str, object], name: str, alias: str) -> object:
    if name in given and alias in given and given[name] != given[alias]:
        raise InputError(f"`{name}` and `{alias}` disagree. Give only one of them.")
    return given.get(name, given.get(alias))


def _loras(given: Mapping[str, object]) -> tuple[Lora, ...]:
    named = _either(given, "lora", "lora_path")
    loras = () if named is None else parse_loras(named)
    if (scales := given.get("lora_scale")) is None:
        return loras
    scales = scales if isinstance(scales, list | tuple) else [scales]
    if not loras or len(scales) not in (1, len(loras)) or any(x.scale != 1 for x in loras):
        raise InputError(
            f"There are {len(scales)} `lora_scale` values for {len(loras)} LoRAs. Give one for "
            "all or one for each, and no other scale."
        )
    scales = list(scales) * (len(loras) // len(scales))
    return parse_loras([vars(x) | {"scale": s} for x, s in zip(loras, scales, strict=True)])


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
