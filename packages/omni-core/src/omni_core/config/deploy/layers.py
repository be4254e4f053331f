"""Puts in order everything that was said about one stage."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from omni_core.config.deploy.check import check, unknown_key
from omni_core.config.deploy.documents import Chain, entries, overlays
from omni_core.config.deploy.schema import DeployFile, Overlay, Override, Values
from omni_core.config.settings import ARGUMENT, SPELLINGS
from omni_core.config.table import Table, placed
from omni_core.config.values import table
from omni_core.plugin.errors import InputError

_OVERRIDES = "--stage-overrides"
_MERGED = (
    "default_sampling_params",
    "default_pooling_params",
    "subtalker_sampling_params",
    "engine_extras",
)
_FOR_DEPLOYMENT = ("async_chunk", "stage_overrides", "ray_address")
_FOR_ALL_STAGES = set(Overlay.names()) - {"stages"}


@dataclass(frozen=True)
class Layer:
    values: Table
    scope: Literal["top", "stage", "argument", "override"]
    """The top level and arguments speak to every stage."""
    deep: Collection[str] | None = _MERGED


def stage_ids(chains: list[Chain]) -> list[int]:
    files = [file for chain in chains for file in chain]
    ids = sorted({entry["stage_id"] for file in files for entry in entries(file)}) or [0]
    for overlay in (overlay for file in files for overlay in overlays(file).values()):
        for entry in entries(overlay):
            existing(entry["stage_id"], ids, entry.places["stage_id"])
    return ids


def existing(number: object, ids: Collection[int], place: str) -> int:
    for stage in ids:
        if str(number) == str(stage):
            return stage
    known = ", ".join(map(str, ids))
    raise InputError(f"{place}: There is no stage {number!s:.80}. The stages are: {known}.")


def from_files(chains: list[Chain], stage: int, platform: str) -> list[Layer]:
    """Within a chain, inheritance comes first: a base's overlay is above its child's stages."""
    layers: list[Layer] = []
    for chain in chains:
        own = [overlay for file in chain if (overlay := overlays(file).get(platform))]
        for sections, deep in ((chain, _MERGED), (own, (*_MERGED, "env"))):
            layers += [Layer(section.only(_FOR_ALL_STAGES), "top") for section in sections]
            said = [e for section in sections for e in entries(section) if e["stage_id"] == stage]
            layers += _unnested(said, Layer(Table(), "stage", deep))
    return layers


def from_arguments(
    arguments: Mapping[str, Any], ids: Collection[int]
) -> tuple[Layer, dict[int, list[Layer]]]:
    """The layer for every stage, and each stage's overrides."""
    known = {*Values.names(), *Values.passed, *SPELLINGS, *_FOR_DEPLOYMENT}
    for name in arguments.keys() - known:
        raise unknown_key("setting", name, known)
    given = {name: value for name, value in arguments.items() if value is not None}
    check(DeployFile, Table.of({"async_chunk": given.pop("async_chunk", None)}, ARGUMENT))
    address = given.pop("ray_address", "auto")
    if not (isinstance(address, str) and address):
        raise InputError(f"`ray_address` must be text such as HOST:6379, not {address!r:.80}.")
    example = '{"0": {"max_num_seqs": 4}}'
    overrides: dict[int, list[Layer]] = {}
    for key, entry in table(
        "stage_overrides", given.pop("stage_overrides", {}), None, example
    ).items():
        own = placed(table("stage_overrides", entry, None, example), _OVERRIDES)
        check(Override, own)
        layers = _unnested([own], Layer(Table(), "override", (*_MERGED, "env")))
        overrides.setdefault(existing(key, ids, _OVERRIDES), []).extend(layers)
    # `Settings` checks its own spellings, which may be Python objects.
    values = placed({name: given[name] for name in given if name not in SPELLINGS}, ARGUMENT)
    check(Values, values)
    return Layer(Table.of(given | values, ARGUMENT), "argument", (*_MERGED, "env")), overrides


def _unnested(said: list[Table], like: Layer) -> Iterator[Layer]:
    """`engine_args` and `runtime` are above the flat keys."""
    for entry in said:
        yield replace(
            like, values=entry.only(entry.keys() - {"stage_id", "engine_args", "runtime"})
        )
    for entry in said:
        if entry.get("engine_args"):
            yield replace(like, values=entry["engine_args"], deep=None)
    for runtime in [entry["runtime"] for entry in said if entry.get("runtime")][-1:]:
        yield replace(like, values=runtime)


def without_nulls(layers: list[Layer]) -> list[Layer]:
    """A null takes back what the layers below it, at its own level, gave for that key."""
    kept: list[Layer] = []
    taken: dict[bool, set[str]] = {True: set(), False: set()}
    for layer in reversed(layers):
        gone = taken[layer.scope == "top"]
        gone |= {key for key, value in layer.values.items() if value is None}
        kept.insert(0, replace(layer, values=layer.values.only(layer.values.keys() - gone)))
    return kept


def flattened(layers: list[Layer]) -> Table:
    values = Table()
    for layer in layers:
        below, values = values, values.merged(layer.values, layer.deep)
        for key, value in layer.values.items():
            if values[key] is not value:  # It was merged, so it has both sources.
                values.places[key] = f"{layer.values.places[key]} over {below.places[key]}"
    return values
