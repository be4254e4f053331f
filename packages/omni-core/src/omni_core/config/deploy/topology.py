"""Which stages read which, and through what connector."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from importlib import metadata
from itertools import pairwise

from omni_core.config.deploy.layers import existing
from omni_core.config.deploy.resolved import SHARED_MEMORY, ConnectorConfig
from omni_core.config.table import Table, plain
from omni_core.plugin.errors import InputError, unknown

KEYS = ("inputs", "input_connectors", "output_connectors")
# vLLM-Omni's files name these, so they plan. Running one takes a package that provides it.
_PLANNED = ("MooncakeTransferEngineConnector", "MoriTransferEngineConnector")


def installed_connectors() -> set[str]:
    return {SHARED_MEMORY, *metadata.entry_points(group="omni.connectors").names}


def connect(stages: Mapping[int, Table], top: Table) -> dict[int, Table]:
    """Each stage's connectors by the stage that they read, with the stages in running order."""
    connectors = _connectors(top.get("connectors") or Table())
    inputs = {number: Table() for number in stages}
    named: dict[tuple[int, int], str] = {}
    for source, target, alias, place in _stated(stages, top):
        listed = stages[target].get("inputs")
        if listed is not None and source not in listed:
            raise InputError(
                f"{place}: Stage {source} is not among the `inputs` of stage {target} "
                f"({stages[target].places['inputs']}). Add it there."
            )
        if alias is None:
            inputs[target].put(source, ConnectorConfig(), place)
            continue
        if alias not in connectors:
            refusal = unknown("connector alias", alias, connectors or ["none is defined"])
            raise InputError(f"{place}: {refusal} Define it under `connectors`.")
        if connectors[named.setdefault((source, target), alias)] != connectors[alias]:
            raise InputError(
                f"{place}: The edge from stage {source} to {target} has two connectors, "
                f"{named[source, target]} and {alias}. Use one at both ends."
            )
        inputs[target].put(source, connectors[alias], place)
    for before, number in pairwise(stages):
        if not inputs[number] and "inputs" not in stages[number] and number not in inputs[before]:
            inputs[number].put(before, ConnectorConfig(), "")
    try:
        return {number: inputs[number] for number in TopologicalSorter(inputs).static_order()}
    except CycleError as error:
        cycle = error.args[1]
        place = max(inputs[b].places[a] for a, b in pairwise(cycle))
        raise InputError(
            f"{place}: The stages make a cycle: {' -> '.join(map(str, cycle))}. Remove an edge. "
            "A stage reads the one before it unless it has `inputs`."
        ) from None


def _stated(stages: Mapping[int, Table], top: Table) -> Iterator[tuple[int, int, str | None, str]]:
    """Source, target, alias and place. The edges with a connector come last."""
    for edge in top.get("edges") or []:
        source, target = (existing(edge[end], stages, edge.places[end]) for end in ("from", "to"))
        yield source, target, None, edge.place
    for number, stage in stages.items():
        for source in stage.get("inputs", []):
            place = stage.places["inputs"]
            yield existing(source, stages, place), number, None, place
    for number, stage in stages.items():
        for key, prefix in (
            ("input_connectors", "from_stage_"),
            ("output_connectors", "to_stage_"),
        ):
            for end, alias in stage.get(key, {}).items():
                place = stage[key].places[end]
                if not end.startswith(prefix):
                    known = [f"{prefix}{other}" for other in stages if other != number]
                    raise InputError(f"{place}: {unknown('key', end, known)}")
                other = existing(end.removeprefix(prefix), stages, place)
                source, target = (other, number) if key == "input_connectors" else (number, other)
                yield source, target, alias, place


def _connectors(defined: Table) -> dict[str, ConnectorConfig]:
    connectors = {}
    for alias, entry in defined.items():
        name = (entry or {}).get("name") or SHARED_MEMORY
        if name not in (known := installed_connectors().union(_PLANNED)):
            raise InputError(f"{entry.places['name']}: {unknown('connector', name, known)}")
        connectors[alias] = ConnectorConfig(
            name=name, extra=plain((entry or {}).get("extra")) or {}
        )
    return connectors
