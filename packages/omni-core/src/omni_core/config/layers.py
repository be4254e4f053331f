"""Defines the layers in which settings are given, and their one order of precedence."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any

from omni_core.config import offload, quantization, tiling
from omni_core.config.keys import StageKeys
from omni_core.config.sources import ARGUMENT, Source, SourceKind, implied
from omni_core.config.table import Table, with_source
from omni_core.plugin.errors import InputError

COMPOUND_SETTINGS = {
    "offload": offload.SPELLINGS,
    "vae_tiling": tiling.SPELLINGS,
    "max_memory": ("max_memory",),
    "lora": ("lora", "lora_path", "lora_scale"),
    "components": ("components",),
    "ip_adapter": ("ip_adapter", "ip_adapter_scale"),
    "textual_inversion": ("textual_inversion",),
    "cache": ("cache", "cache_backend", "cache_config"),
    "quantization": quantization.SPELLINGS,
}
"""The settings that resolve to a value of their own type, each with all of its spellings."""

MODEL_NAMES = ("base_model", "ip_adapter_encoder")
"""The settings of a diffusion stage that each name one more model, as a folder or an id."""
PIPELINE_PARTS = (*MODEL_NAMES, "components", "ip_adapter", "textual_inversion")
"""The settings that add to a diffusers pipeline, or change its parts, as it loads."""

_VARIABLES = {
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
"""The keys whose mappings a file merges with its base's, and does not replace."""
MERGED_BY_OTHER_LAYERS = (*MERGED_BY_FILES, "env")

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
    """Whether it is for every stage that has the key, as a file's top level and arguments are."""
    merged_keys: Collection[str] | None = MERGED_BY_OTHER_LAYERS
    """The keys whose mappings merge with those below, and do not replace them. None means all."""

    def only(self, keys: Collection[str]) -> "Layer":
        """Returns a copy that has just these keys."""
        return replace(self, values=self.values.only(keys))

    def on_top_of(self, below: Table) -> Table:
        """Returns `below` with this layer's values. A merged mapping names both of its sources."""
        values = below.merged(self.values, self.merged_keys)
        for key, source in self.values.sources.items():
            was_merged = values[key] is not self.values[key]
            if was_merged:
                values.sources[key] = source.reworded(f"{source} over {below.sources[key]}")
        return values


COMMAND_LINE_DEFAULTS = Layer(
    Table.of({"offload": "auto"}, implied("the command line's default")), Precedence.DEFAULT
)


def flattened(layers: Iterable[Layer]) -> Table:
    """Returns the value that wins for each key, with no spelling translated."""
    values = Table()
    for layer in sorted(layers, key=lambda layer: layer.precedence):
        values = layer.on_top_of(values)
    return values


def variable_layer(keys: Collection[str]) -> Layer:
    """Returns what the environment says about these keys. A blank variable counts as unset."""
    values = Table()
    for key, name in _VARIABLES.items():
        text = os.environ.get(name, "").strip()
        if text and key in keys:
            source = Source(name, SourceKind.VARIABLE)
            values.put(key, _as_in_a_file(key, text, source), source)
    return Layer(values, Precedence.VARIABLE, is_for_all_stages=True)


def argument_layer(arguments: Mapping[str, object]) -> Layer:
    """Validates flags or Python arguments, and returns their layer. None counts as left out."""
    not_none = {key: value for key, value in arguments.items() if value is not None}
    values = Table.of(not_none, ARGUMENT)
    return Layer(checked_python_values(values), Precedence.ARGUMENT, is_for_all_stages=True)


def checked_python_values(values: Table) -> Table:
    """Validates keys that were given in Python, and returns them as a file would give them.

    Compound settings may hold objects that no file could, such as a `Lora`. The resolver validates
    those as it reads them.
    """
    converted = Table(values.source)
    for key, source in values.sources.items():
        converted.put(key, _as_in_a_file(key, values[key], source), source)
    platform = converted.get("platform", "")
    if not isinstance(platform, str):  # Discovery knows which names exist.
        raise InputError(f"`platform` must be text, not {platform!r:.80}.")
    schema_keys = converted.without({*_COMPOUND_KEYS, "platform"})
    if schema_keys:
        StageKeys.check(schema_keys)
    return converted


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
