"""Defines the layers in which settings are given, and their one order of precedence."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from omni_core.config import offload, tiling
from omni_core.config.keys import StageKeys
from omni_core.config.sources import ARGUMENT, Source, SourceKind, implied
from omni_core.config.table import Table, with_source

COMPOUND_SETTINGS = {
    "offload": offload.SPELLINGS,
    "vae_tiling": tiling.SPELLINGS,
    "max_memory": ("max_memory",),
    "lora": ("lora", "lora_path", "lora_scale"),
    "cache": ("cache", "cache_backend", "cache_config"),
}
"""The settings that resolve to a value of their own type, each with all of its spellings."""

VARIABLES = {
    "platform": "OMNI_PLATFORM",
    "graph_capture": "OMNI_GRAPH_CAPTURE",
    "offload": "OMNI_OFFLOAD",
    "max_memory": "OMNI_MAX_MEMORY",
    "diffusion_attention_backend": "DIFFUSION_ATTENTION_BACKEND",
}
"""By key, the environment variable that sets it."""

MERGED_BY_FILES = (
    "default_sampling_params",
    "default_pooling_params",
    "subtalker_sampling_params",
    "engine_extras",
)
"""The keys whose mappings a file merges with its base's. Other layers merge `env` too."""

_COMPOUND_KEYS = frozenset().union(*COMPOUND_SETTINGS.values())
_SWITCH_WORDS = {"0": False, "false": False, "1": True, "true": True}


class Precedence(IntEnum):
    """Precedence orders layers from low to high. Layers of one precedence keep their order."""

    DEFAULT = auto()
    """The command line's defaults, then the platform's, then what other settings imply."""
    FILE = auto()
    """The recipe and its overlay, then the deploy file and its overlay."""
    VARIABLE = auto()
    ARGUMENT = auto()
    OVERRIDE = auto()


@dataclass(frozen=True)
class Layer:
    """A Layer holds the keys that one place gives a stage, as they were spelled there."""

    values: Table
    precedence: Precedence
    is_for_all_stages: bool = False
    """A file's top level and the arguments speak to every stage that has the key."""
    merged_keys: Collection[str] | None = (*MERGED_BY_FILES, "env")
    """The keys whose mappings merge with those below, and do not replace them. None means all."""

    def only(self, keys: Collection[str]) -> "Layer":
        """Returns a copy that has just these keys."""
        values = self.values.only(keys)
        return Layer(values, self.precedence, self.is_for_all_stages, self.merged_keys)

    def on_top_of(self, below: Table) -> Table:
        """Returns `below` with this layer's values. A merged mapping names both of its sources."""
        values = below.merged(self.values, self.merged_keys)
        for key, source in self.values.sources.items():
            if values[key] is not self.values[key]:
                values.sources[key] = source.reworded(f"{source} over {below.sources[key]}")
        return values


COMMAND_LINE_DEFAULTS = Layer(
    Table.of({"offload": "auto"}, implied("the command line's default")), Precedence.DEFAULT
)


def in_order(layers: Iterable[Layer]) -> list[Layer]:
    """Returns the layers from the lowest precedence to the highest."""
    return sorted(layers, key=lambda layer: layer.precedence)


def flattened(layers: Iterable[Layer]) -> Table:
    """Returns the value that wins for each key, with no spelling translated."""
    values = Table()
    for layer in in_order(layers):
        values = layer.on_top_of(values)
    return values


def variable(name: str) -> str | None:
    """Returns an environment variable's value, or None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def variable_layer(keys: Collection[str]) -> Layer:
    """Returns what the environment says about these keys."""
    values = Table()
    for key, name in VARIABLES.items():
        text = variable(name) if key in keys else None
        if text is not None:
            source = Source(name, SourceKind.VARIABLE)
            values.put(key, _as_in_a_file(key, text, source), source)
    return Layer(values, Precedence.VARIABLE, is_for_all_stages=True)


def argument_layer(arguments: Mapping[str, object]) -> Layer:
    """Validates flags or Python arguments, and returns their layer. None counts as left out."""
    values = Table(ARGUMENT)
    for key, value in arguments.items():
        if value is not None:
            values.put(key, value, ARGUMENT)
    return Layer(checked_python_values(values), Precedence.ARGUMENT, is_for_all_stages=True)


def checked_python_values(values: Table) -> Table:
    """Validates keys that were given in Python, and returns them as a file would give them.

    Compound settings may hold objects that no file could, such as a `Lora`. The resolver validates
    those as it reads them.
    """
    converted = Table(values.source)
    for key, source in values.sources.items():
        converted.put(key, _as_in_a_file(key, values[key], source), source)
    if "platform" in converted:
        check_platform_name(converted["platform"])
    schema_keys = converted.without({*_COMPOUND_KEYS, "platform"})
    if schema_keys:
        StageKeys.check(schema_keys)
    return converted


def check_platform_name(name: object) -> None:
    """Refuses a `platform` argument that is not text. Discovery knows which names exist."""
    if not isinstance(name, str):
        raise ARGUMENT.refusal(f"`platform` must be text, not {name!r:.80}.")


def _as_in_a_file(key: str, value: Any, source: Source) -> object:
    if key in _COMPOUND_KEYS:
        return value
    if key == "dtype":
        return str(value).removeprefix("torch.")
    if key == "graph_capture" and isinstance(value, str):
        if value.lower() not in _SWITCH_WORDS:
            raise source.refusal(f"`graph_capture` must be 0 or 1, not {value!r}.")
        return _SWITCH_WORDS[value.lower()]
    return with_source(value, source)
