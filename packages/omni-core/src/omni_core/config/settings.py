"""Turns every spelling of a setting into one immutable value that knows where it came from."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omni_core.config import offload, tiling
from omni_core.config.cache import StepCache, check_options, parse_cache
from omni_core.config.lora import Lora, parse_loras
from omni_core.config.offload import Offload
from omni_core.config.table import Table
from omni_core.config.tiling import Tiling
from omni_core.config.values import Frozen, byte_count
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
    "revision": str,
    "variant": str,
}
_GROUPS = {
    "offload": offload.SPELLINGS,
    "vae_tiling": tiling.SPELLINGS,
    "max_memory": ("max_memory",),
    "lora": ("lora", "lora_path", "lora_scale"),
    "cache": ("cache", "cache_backend", "cache_config"),
}
_SETTING_OF = {name: name for name in _TYPES} | {
    name: setting for setting, group in _GROUPS.items() for name in group
}
SPELLINGS = tuple(_SETTING_OF)
ARGUMENT = "an argument"
_COMMAND_LINE = "the command line's default"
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
    revision: str | None = None
    """A branch, tag or commit of the model's repository. None means its main branch."""
    variant: str | None = None
    """Which weight files to load, such as "fp16". None chooses by the dtype."""
    offload: Offload = field(default_factory=Offload)
    vae_tiling: Tiling = field(default_factory=Tiling)
    max_memory: int | None = None
    lora: tuple[Lora, ...] = ()
    cache: StepCache | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where each value that is not the core's default came from."""

    stated: frozenset[str] = field(default=frozenset(), compare=False)
    """Those that an argument or a deploy file asked for."""

    def was_argument(self, name: str) -> bool:
        return name in self.stated

    def was_given(self, name: str) -> bool:
        return name in self.stated or self.sources.get(name, "") in _VARIABLES.values()


def resolve(
    arguments: Mapping[str, object],
    defaults: Mapping[str, Default] | None = None,
    *,
    command_line: bool = False,
    files: Sequence[Table] = (),
    overrides: Sequence[Table] = (),
    skipping: Collection[str] = (),
) -> Settings:
    """Low to high: the core, the backend's defaults, files, the environment, arguments, overrides.

    The environment is not read for the settings in `skipping`.
    """
    for name in arguments.keys() - SPELLINGS:
        raise unknown("setting", name, SPELLINGS)
    # A backend may carry defaults for settings that only a newer core has.
    offered = {name: default for name, default in (defaults or {}).items() if name in _BY_PLATFORM}
    variables = {name: variable for name, variable in _VARIABLES.items() if name not in skipping}
    layers = [
        (Table.of({"offload": "auto"} if command_line else {}, _COMMAND_LINE), False),
        *((Table.of({name: d.value}, by_platform(d)), False) for name, d in offered.items()),
        *((layer, True) for layer in files),
        *((Table.of({name: variable(v)}, v), False) for name, v in variables.items()),
        *((layer, True) for layer in (Table.of(arguments, ARGUMENT), *overrides)),
    ]
    settings, spelled = Settings(), False
    sources: dict[str, str] = {}
    stated: dict[str, bool] = {}
    held: dict[str, object] = {}
    for layer, is_stated in layers:
        for setting, given in _by_setting(layer).items():
            source = layer.places[next(iter(given))]
            try:
                values = _read(_completed(setting, given, held, settings), settings)
            except InputError as error:
                raise _blamed(error, layer.only(given), source) from None
            settings = replace(settings, **values)
            sources |= dict.fromkeys(values, source)
            stated |= dict.fromkeys(values, is_stated)
            spelled |= bool(given.keys() & tiling.SPELLINGS[:2])
    if settings.max_memory and "offload" not in sources:
        settings = replace(settings, offload=Offload(mode="auto"))
        sources["offload"] = "implied by max_memory"
    if (settings.offload.mode == "auto" or settings.max_memory or command_line) and not spelled:
        settings = replace(settings, vae_tiling=replace(settings.vae_tiling, tiles=True))
        sources["vae_tiling"], stated["vae_tiling"] = "the plan, as memory demands", False
    return replace(settings, sources=Frozen(sources), stated=frozenset(filter(stated.get, stated)))


def by_platform(default: Default) -> str:
    return f"the platform's default: {default.reason}"


def requested_platform(argument: str | None) -> str | None:
    """The platform alone, which must be known before its defaults are."""
    name = variable(_VARIABLES["platform"]) if argument is None else argument
    return None if name is None else str(_clean("platform", name))


def _by_setting(layer: Table) -> dict[str, dict[str, object]]:
    found: dict[str, dict[str, object]] = {}
    for name, value in layer.items():
        if name in _SETTING_OF and value is not None:
            found.setdefault(_SETTING_OF[name], {})[name] = value
    return found


def _completed(
    setting: str, given: dict[str, object], held: dict[str, Any], earlier: Settings
) -> dict[str, object]:
    """A layer may give half of a pair. `held` has the pairs as the layers below it left them."""
    if setting == "offload":
        undone = any(
            v is False and offload.LEGACY.get(n) == earlier.offload for n, v in given.items()
        )
        return {"offload": "none"} if undone and not offload.parse_offload(given) else given
    if setting not in ("cache", "lora"):
        return given
    main, alias, detail = _GROUPS[setting]
    below, named = held.get(setting, {}), given.get(main, given.get(alias))
    if named is None:
        given = below | given
    elif detail in below and isinstance(named, str):
        same_cache = setting == "cache" and earlier.cache and named == earlier.cache.backend
        if same_cache or (setting == "lora" and isinstance(below[detail], int | float)):
            given = {detail: below[detail]} | given
    held[setting] = given
    return given


def _blamed(error: InputError, given: Table, source: str) -> InputError:
    if source in _VARIABLES.values():
        return error if source in str(error) else InputError(f"{source} is wrong. {error}")
    return error if source == ARGUMENT else InputError(f"{given.blame(error) or source}: {error}")


def _read(given: Mapping[str, object], earlier: Settings) -> dict[str, Any]:
    """The settings that these spellings give, under their own names."""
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


def variable(name: str) -> str | None:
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
