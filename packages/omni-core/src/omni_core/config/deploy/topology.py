"""Works out which stages read which, and through what connector."""

from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from importlib import metadata
from itertools import pairwise
from typing import NamedTuple

from omni_core.config.deploy.resolved import INPUT_PREFIX, SHARED_MEMORY, ConnectorConfig
from omni_core.config.deploy.stage_layers import existing_stage
from omni_core.config.keys import rules_of
from omni_core.config.sources import CORE, Source
from omni_core.config.table import Table, plain
from omni_core.plugin.errors import unknown

_OUTPUT_PREFIX = "to_stage_"
# vLLM-Omni's files name these, so they plan. Running one takes a package that provides it.
_PLANNED_CONNECTORS = (
    "MooncakeTransferEngineConnector",
    "MoriTransferEngineConnector",
    "NixlConnector",
)


class _StatedEdge(NamedTuple):
    producer: int
    reader: int
    source: Source
    alias: str | None = None
    """Its connector's name under `connectors`, if it names one."""


def installed_connectors() -> set[str]:
    """Returns the names of the connectors that can run here."""
    return {SHARED_MEMORY, *metadata.entry_points(group="omni.connectors").names}


def connect(stages: Mapping[int, Table], top: Table) -> dict[int, Table]:
    """Returns each stage's inputs, as a table from the producer's id to that edge's connector.

    Each stage comes after those that it reads. One that states no input reads the one before it.

    Args:
        stages: By id, the values that won among each stage's layers.
    """
    connectors = _defined_connectors(top.get("connectors") or Table())
    inputs = {stage_id: Table() for stage_id in stages}
    first_aliases: dict[tuple[int, int], str] = {}
    # The edges that name a connector come last, so that they replace the default one.
    for edge in (*_plain_edges(stages, top), *_connector_edges(stages)):
        _check_among_inputs(edge, stages[edge.reader])
        connector = ConnectorConfig()
        if edge.alias is not None:
            if edge.alias not in connectors:
                problem = unknown("connector alias", edge.alias, connectors or ["none is defined"])
                raise edge.source.refusal(f"{problem} Define it under `connectors`.")
            connector = connectors[edge.alias]
            first_alias = first_aliases.setdefault((edge.producer, edge.reader), edge.alias)
            if connectors[first_alias] != connector:
                raise edge.source.refusal(
                    f"The edge from stage {edge.producer} to {edge.reader} has two connectors, "
                    f"{first_alias} and {edge.alias}. Use one at both ends."
                )
        inputs[edge.reader].put(edge.producer, connector, edge.source)

    for previous, stage_id in pairwise(stages):
        states_inputs = bool(inputs[stage_id]) or "inputs" in stages[stage_id]
        if not states_inputs and stage_id not in inputs[previous]:
            inputs[stage_id].put(previous, ConnectorConfig(), CORE)
    return {stage_id: inputs[stage_id] for stage_id in _running_order(inputs)}


def hidden_state_sources(
    kinds: Mapping[int, str | None], inputs: Mapping[int, Collection[int]]
) -> set[int]:
    """Returns the text stages whose hidden states another stage reads. Both are by stage id."""
    producers: set[int] = set()
    for stage_id, kind in kinds.items():
        if rules_of(kind).reads_hidden_states:
            producers.update(inputs[stage_id])
    return {stage_id for stage_id in producers if kinds[stage_id] == "text"}


def _check_among_inputs(edge: _StatedEdge, reader: Table) -> None:
    if "inputs" in reader and edge.producer not in reader["inputs"]:
        raise edge.source.refusal(
            f"Stage {edge.producer} is not among the `inputs` of stage {edge.reader} "
            f"({reader.sources['inputs']}). Add it there."
        )


def _running_order(inputs: Mapping[int, Table]) -> list[int]:
    try:
        return list(TopologicalSorter(inputs).static_order())
    except CycleError as error:
        cycle = error.args[1]
    sources = [inputs[reader].sources[producer] for producer, reader in pairwise(cycle)]
    # Edges that nothing states only run forwards, so a cycle has a stated one.
    raise max(source for source in sources if source is not CORE).refusal(
        f"The stages make a cycle: {' -> '.join(map(str, cycle))}. Remove an edge. "
        "A stage reads the one before it unless it has `inputs`."
    )


def _plain_edges(stages: Mapping[int, Table], top: Table) -> Iterator[_StatedEdge]:
    """Yields the edges that `edges` and `inputs` state."""
    for edge in top.get("edges") or []:
        producer = existing_stage(edge["from"], stages, edge.sources["from"])
        reader = existing_stage(edge["to"], stages, edge.sources["to"])
        yield _StatedEdge(producer, reader, edge.source)
    for stage_id, stage in stages.items():
        for producer in stage.get("inputs", []):
            source = stage.sources["inputs"]
            yield _StatedEdge(existing_stage(producer, stages, source), stage_id, source)


def _connector_edges(stages: Mapping[int, Table]) -> Iterator[_StatedEdge]:
    """Yields the edges that `input_connectors` and `output_connectors` state."""
    for stage_id, stage in stages.items():
        for key, prefix in (
            ("input_connectors", INPUT_PREFIX),
            ("output_connectors", _OUTPUT_PREFIX),
        ):
            for end, alias in stage.get(key, {}).items():
                source = stage[key].sources[end]
                if not end.startswith(prefix):
                    known = [f"{prefix}{other}" for other in stages if other != stage_id]
                    raise source.refusal(unknown("key", end, known))
                other = existing_stage(end.removeprefix(prefix), stages, source)
                if key == "input_connectors":
                    yield _StatedEdge(other, stage_id, source, alias)
                else:
                    yield _StatedEdge(stage_id, other, source, alias)


def _defined_connectors(definitions: Table) -> dict[str, ConnectorConfig]:
    connectors = {}
    for alias in definitions:
        entry = definitions[alias] or Table()
        name = entry.get("name") or SHARED_MEMORY
        known = installed_connectors().union(_PLANNED_CONNECTORS)
        if name not in known:
            raise entry.sources["name"].refusal(unknown("connector", name, known))
        connectors[alias] = ConnectorConfig(name=name, extra=plain(entry.get("extra")) or {})
    return connectors
