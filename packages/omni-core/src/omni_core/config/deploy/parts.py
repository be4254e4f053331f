"""Gives a model of several parts a stage for each, where nothing else states a topology."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from omni_core.config.deploy import documents, layers
from omni_core.config.table import placed
from omni_core.config.values import table
from omni_core.plugin.families import installed_topologies

KindsOf = Callable[[str, str | None], Sequence[str]]
"""From a model and its revision to the kinds of its stages."""


def implied_stages(
    chains: list[documents.Chain],
    model: str | None,
    arguments: Mapping[str, Any],
    kinds_of: KindsOf,
) -> list[documents.Chain]:
    """A file to go below the others, or none."""
    top = documents.top_level(chains)
    if (pipeline := top.get("pipeline")) in installed_topologies():
        kinds: Sequence[str]
        kinds, place = installed_topologies()[pipeline], top.places["pipeline"]
    elif pipeline or model is None or _states_topology(chains, arguments):
        return []
    else:
        layers.from_arguments({**arguments, "stage_overrides": None}, ())  # Before any download.
        revisions = [own["revision"] for own in _said(chains, arguments) if own.get("revision")]
        kinds, place = kinds_of(model, revisions[-1] if revisions else None), "the model's files"
        if len(kinds) == 1:
            return []
    stages = [{"stage_id": n, "kind": kind} for n, kind in enumerate(kinds)]
    return [[placed({"stages": stages}, place)]]


def _states_topology(chains: list[documents.Chain], arguments: Mapping[str, Any]) -> bool:
    return any(own.get("kind") or own.get("model") for own in _said(chains, arguments))


def _said(chains: list[documents.Chain], arguments: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Every mapping of stage keys in the files and the arguments, from low precedence to high."""
    overrides = table("stage_overrides", arguments.get("stage_overrides") or {}, None, "{}")
    entries = [entry for chain in chains for file in chain for entry in documents.entries(file)]
    return [own for own in (*entries, arguments, *overrides.values()) if isinstance(own, Mapping)]
