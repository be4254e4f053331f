"""Resolves the keys of one stage, given its kind."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

from omni_core.config import parallel
from omni_core.config.deploy import schema, topology
from omni_core.config.deploy.check import near_miss
from omni_core.config.deploy.devices import parse_devices
from omni_core.config.deploy.layers import Layer, flattened
from omni_core.config.deploy.stage_settings import CORE, READ, resolve_settings
from omni_core.config.settings import Settings, by_platform
from omni_core.config.table import Table, at, plain
from omni_core.config.values import byte_count
from omni_core.options.checks import clean_options, whole_number
from omni_core.plugin import Backend, Host
from omni_core.plugin.errors import InputError

_VLLMS_OWN = schema.VLLM_ARGUMENTS - set(schema.Values.names())
# vLLM-Omni's files carry these on stages of any kind.
_TOLERATED = schema.VLLM_ARGUMENTS.union(schema.Unclaimed.names())
# A Talker's input comes from elsewhere at each step, so it can be neither named nor made again.
_ALWAYS_OFF = {
    "talker": ("enable_prefix_caching", "replayable"),
    "vocoder": ("enable_prefix_caching",),
}


@cache
def keys_of(kind: str | None) -> frozenset[str]:
    """Any key may turn out to apply to a stage whose kind is unknown."""
    own = schema.Values if kind is None else schema.KINDS.get(kind, schema.Section)
    return own.passed.union(own.names(), schema.AnyKind.names(), topology.KEYS, ["platform"])


def resolve_values(
    layers: list[Layer],
    kind: str | None,
    backend: Backend,
    taken: Collection[str],
    command_line: bool,
) -> tuple[Table, Settings, list[str]]:
    """Also returns the keys that do not apply. `taken` has those that apply to some stage."""
    idle = [key for layer in layers for key in _not_applying(layer, kind, taken)]
    layers = [replace(layer, values=layer.values.only(keys_of(kind))) for layer in layers]
    layers = _with_degrees_folded(layers, kind)
    given, values = flattened(layers), _defaults(kind, backend)
    for key in [key for key in given if key in values]:
        with at(given.places[key]):
            values.put(key, _clean(key, plain(given[key])), given.places[key])
    engine = values.get("engine")
    settings, shown = resolve_settings(layers, backend, kind, engine, command_line)
    values = values.merged(shown)
    passed = given.only(_VLLMS_OWN)
    if kind is None or kind in schema.KINDS:
        _check_options(given.get("default_sampling_params") or Table())
    if kind == "diffusion":
        with at(values.places["default_sampling_params"]):
            values["default_sampling_params"] = clean_options(values["default_sampling_params"])
    if kind in schema.KINDS:
        extras = given.get("engine_extras") or Table()
        forwarded = extras.only(_VLLMS_OWN if engine == "vllm" else ())
        idle += [f"engine_extras.{key}" for key in extras if key not in forwarded]
        passed = forwarded.merged(passed)
    if engine == "embedded":
        idle, passed = [*idle, *passed], Table()
    if kind in ("text", None):
        places = "; ".join(f"{key}: {place}" for key, place in passed.places.items())
        values.put("engine_args", plain(passed), places or CORE)
    for key in _ALWAYS_OFF.get(kind or "", ()):
        if given.get(key) is not False:
            idle += [key] * (key in given)
            values.put(key, False, f"always, for a {kind}")
    if kind == "vocoder":  # vLLM-Omni's files give it a language model's.
        stated = values["default_sampling_params"]
        idle += [f"default_sampling_params.{key}" for key in stated if key != "seed"]
        values["default_sampling_params"] = {key: stated[key] for key in stated.keys() & {"seed"}}
    on_cpu = backend.device_type == "cpu"
    if kind in ("text", "talker") and on_cpu and "gpu_memory_utilization" in given:
        idle.append("gpu_memory_utilization")
        values.put("gpu_memory_utilization", None, CORE)
    return values, settings, list(dict.fromkeys(idle))


def _with_degrees_folded(layers: list[Layer], kind: str | None) -> list[Layer]:
    """A degree that is a key or a flag of its own joins the `parallel_config` below it."""
    keys = set(parallel.KEYS.values()) - (set() if kind == "diffusion" else _VLLMS_OWN)
    folded, degrees = [], Table()
    for layer in layers:
        values, own = layer.values.only(layer.values.keys() - keys), layer.values.only(keys)
        degrees = values.get("parallel_config", degrees)
        for key, degree in own.items():
            with at(own.places[key]):
                whole_number(key, degree, 1, 2**31)
            degrees = degrees.merged(own)
            values.put("parallel_config", degrees, own.places[key])
        folded.append(replace(layer, values=values))
    return folded


def _not_applying(layer: Layer, kind: str | None, taken: Collection[str]) -> list[str]:
    keys = [key for key in layer.values if key not in keys_of(kind)]
    if layer.scope in ("top", "argument"):
        keys = [key for key in keys if key not in taken]
    for key in keys:
        if layer.scope == "argument" or key not in _TOLERATED:
            owners = " and ".join(name for name in schema.KINDS if key in keys_of(name))
            whose = f"is for {owners} stages" if owners else "is read by no kind of stage"
            here = "there is none here" if layer.scope == "argument" else f"this is a {kind} stage"
            raise InputError(f"{layer.values.places[key]}: `{key}` {whose}, and {here}. Remove it.")
    return keys


def _defaults(kind: str | None, backend: Backend) -> Table:
    values = Table()
    for section in (schema.AnyKind, schema.Values):  # The common keys come first.
        for name, field in section.model_fields.items():
            if name in keys_of(kind) and name not in (*READ, *parallel.KEYS.values()):
                values.put(name, field.get_default(), CORE)
    if (default := backend.defaults.get("enable_prefix_caching")) and kind in ("text", None):
        values.put("enable_prefix_caching", default.value, by_platform(default))
    if kind == "text":
        values.put("engine", *_engine(backend))
    return values


def _engine(backend: Backend) -> tuple[str, str]:
    if backend.device_type == "cpu":
        return "embedded", "the default on a CPU; `omni-core[vllm]` is for accelerators"
    if Host().version("vllm"):
        return "vllm", "the default on an accelerator, as `omni-core[vllm]` is installed"
    return "embedded", "the default without vLLM; `omni-core[vllm]` is better on an accelerator"


def _clean(key: str, value: Any) -> object:
    if key == "devices":
        return parse_devices(value)
    if key == "kv_cache_memory_bytes":
        return byte_count(key, value)
    if key == "env":
        for name, setting in value.items():
            if not name or "=" in name or "\0" in f"{name}{setting}":
                raise InputError(f"{name!r} cannot be set as an environment variable.")
        return {name: str(v).lower() if type(v) is bool else str(v) for name, v in value.items()}
    return value


def _check_options(options: Table) -> None:
    """A pipeline has arguments of its own, so only the running stage knows every valid name."""
    known = schema.COMMON_OPTIONS
    for name, place in options.places.items():
        near = near_miss(name, known, 0.85)
        if near and f"_{near}" not in name and f"{near}_" not in name:
            raise InputError(f"{place}: Unknown option {name!r}. Did you mean {near!r}?")
