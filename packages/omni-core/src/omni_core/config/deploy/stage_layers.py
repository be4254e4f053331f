"""Gathers the layers that deploy files, arguments and overrides give each stage."""

from collections.abc import Collection, Mapping
from typing import Any

from omni_core.config.deploy.documents import Chain, files_of, overlays, stage_entries
from omni_core.config.deploy.schema import DeployFile, Overlay, StageOverride
from omni_core.config.keys import StageKeys
from omni_core.config.layers import (
    MERGED_BY_FILES,
    MERGED_BY_OTHER_LAYERS,
    Layer,
    Precedence,
    argument_layer,
)
from omni_core.config.sources import ARGUMENT, Source, SourceKind
from omni_core.config.table import Table, with_source
from omni_core.config.validation import unknown_key
from omni_core.config.values import read_mapping
from omni_core.plugin.errors import InputError

_OVERRIDES = Source("--stage-overrides", SourceKind.OVERRIDE)
_OVERRIDES_EXAMPLE = '{"0": {"max_num_seqs": 4}}'
_DEPLOYMENT_ARGUMENTS = ("async_chunk", "stage_overrides", "ray_address")
_TOP_LEVEL_DEFAULTS = frozenset(Overlay.names()) - {"stages"}


def stage_ids(chains: list[Chain]) -> list[int]:
    """Returns the ids of the stages, in order. With no file there is one stage."""
    files = files_of(chains)
    ids = sorted({entry["stage_id"] for entry in stage_entries(*files)}) or [0]
    for file in files:
        for entry in stage_entries(*overlays(file).values()):
            existing_stage(entry["stage_id"], ids, entry.sources["stage_id"])
    return ids


def existing_stage(name: object, ids: Collection[int], source: Source) -> int:
    """Returns the id that a number or its text names, and refuses one that no stage has."""
    for stage_id in ids:
        if str(name) == str(stage_id):
            return stage_id
    known = ", ".join(map(str, ids))
    raise source.refusal(f"There is no stage {name!s:.80}. The stages are: {known}.")


def file_layers(chains: list[Chain], stage_id: int, platform: str) -> list[Layer]:
    """Returns what the files say about one stage on one platform.

    A chain's files come before all its overlays, so a base's overlay beats its child's stages.
    """

    def layers_of(sections: list[Table], merged_keys: Collection[str]) -> list[Layer]:
        top_levels = [_top_level_defaults(section) for section in sections]
        entries = [entry for entry in stage_entries(*sections) if entry["stage_id"] == stage_id]
        return [
            *(Layer(values, Precedence.FILE, is_for_all_stages=True) for values in top_levels),
            *_entry_layers(entries, Precedence.FILE, merged_keys),
        ]

    layers = []
    for chain in chains:
        its_overlays = [overlays(file)[platform] for file in chain if overlays(file).get(platform)]
        layers += layers_of(chain, MERGED_BY_FILES)
        layers += layers_of(its_overlays, MERGED_BY_OTHER_LAYERS)
    return layers


def _top_level_defaults(section: Table) -> Table:
    values = section.only(_TOP_LEVEL_DEFAULTS)
    for key, source in values.sources.items():
        values.sources[key] = source.reworded(source)
        values.sources[key].is_top_level = True
    return values


def shared_argument_layer(arguments: Mapping[str, Any]) -> Layer:
    """Validates the arguments, and returns the layer of those that are keys of stages."""
    known = {*StageKeys.known_keys(), "platform", *_DEPLOYMENT_ARGUMENTS}
    for name in arguments:
        if name not in known:
            raise unknown_key("setting", name, known)
    DeployFile.check(Table.of({"async_chunk": arguments.get("async_chunk")}, ARGUMENT))
    address = arguments.get("ray_address")
    if address is not None and not (isinstance(address, str) and address):
        raise InputError(f"`ray_address` must be text such as HOST:6379, not {address!r:.80}.")
    return argument_layer(Table.of(arguments, ARGUMENT).without(_DEPLOYMENT_ARGUMENTS))


def override_entries(arguments: Mapping[str, Any]) -> list[tuple[object, Table]]:
    """Validates `stage_overrides`, and returns each stage's name with its keys."""
    overrides = arguments.get("stage_overrides")
    if overrides is None:
        return []
    entries: list[tuple[object, Table]] = []
    for name, keys in read_mapping("stage_overrides", overrides, None, _OVERRIDES_EXAMPLE).items():
        entry = with_source(
            read_mapping("stage_overrides", keys, None, _OVERRIDES_EXAMPLE), _OVERRIDES
        )
        StageOverride.check(entry)
        entries.append((name, entry))
    return entries


def override_layers(
    entries: list[tuple[object, Table]], ids: Collection[int]
) -> dict[int, list[Layer]]:
    """Returns the layers that `override_entries` give each stage."""
    layers: dict[int, list[Layer]] = {stage_id: [] for stage_id in ids}
    for name, entry in entries:
        stage_id = existing_stage(name, ids, _OVERRIDES)
        layers[stage_id] += _entry_layers([entry], Precedence.OVERRIDE, MERGED_BY_OTHER_LAYERS)
    return layers


def _entry_layers(
    entries: list[Table], precedence: Precedence, merged_keys: Collection[str]
) -> list[Layer]:
    """Unnests vLLM-Omni's `engine_args` and `runtime`, which are above the flat keys."""
    layers = []
    for entry in entries:
        flat_keys = entry.without(("stage_id", "engine_args", "runtime"))
        layers.append(Layer(flat_keys, precedence, merged_keys=merged_keys))
    for entry in entries:
        if entry.get("engine_args"):
            layers.append(Layer(entry["engine_args"], precedence, merged_keys=None))
    runtimes = [entry["runtime"] for entry in entries if entry.get("runtime")]
    if runtimes:  # A child's `runtime` replaces its base's whole.
        layers.append(Layer(runtimes[-1], precedence, merged_keys=merged_keys))
    return layers


def without_nulls(layers: list[Layer]) -> list[Layer]:
    """Applies the nulls. Each takes back what the layers below it gave for its key.

    A null at a file's top level takes back only what top levels gave. Any other null takes back
    only what the other layers gave, so that the stage goes back to the top level's value.
    """
    nulled_at_top: set[str] = set()
    nulled_in_stage: set[str] = set()
    kept = []
    for layer in reversed(layers):
        is_top_level = layer.is_for_all_stages and layer.precedence is Precedence.FILE
        nulled = nulled_at_top if is_top_level else nulled_in_stage
        nulled.update(key for key, value in layer.values.items() if value is None)
        kept.append(layer.only(layer.values.keys() - nulled))
    return kept[::-1]
