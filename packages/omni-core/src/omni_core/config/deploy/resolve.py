"""Resolves a model, a deploy file and arguments into the `Deployment` that the runtime reads."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from omni_core.config import keys
from omni_core.config.deploy import devices, documents, stage_layers, topology
from omni_core.config.deploy.kinds import KindsOf, identify, implied_stages
from omni_core.config.deploy.resolved import Deployment, StageConfig, connector_keys
from omni_core.config.deploy.schema import DeployFile
from omni_core.config.deploy.stage_values import StageValues
from omni_core.config.layers import Layer, Precedence, flattened, variable_layer
from omni_core.config.parallel import Parallel
from omni_core.config.sources import ARGUMENT, CORE, Source, implied
from omni_core.config.table import Table, located, plain
from omni_core.config.values import Frozen
from omni_core.plugin import Backend
from omni_core.plugin.choice import record_of

_TOP_LEVEL_KEYS = ("pipeline", "async_chunk", "session_mode", "duplex_session")
_ON_RAY = Layer(
    Table.of({keys.EXECUTOR: "ray"}, implied("implied by the Ray address")), Precedence.DEFAULT
)
_GIVES_HIDDEN_STATES = Layer(
    Table.of({"engine": "embedded"}, implied("the only one that gives a talker its hidden states")),
    Precedence.DEFAULT,
)


@dataclass
class _StageOnPlatform:
    """A stage whose platform is known, but whose kind may not be yet."""

    backend: Backend
    platform_source: Source
    layers: list[Layer]
    """What files, arguments and overrides say about it on that platform."""


def resolve_deployment(
    model: str | None,
    deploy: str | os.PathLike[str] | None,
    arguments: Mapping[str, Any],
    backend: Backend,
    *,
    kinds_of: KindsOf,
    device_count: int | None,
    command_line: bool = False,
    count_of: Callable[[str], int | None] = lambda platform: None,
) -> Deployment:
    """Returns every stage's settings, connections and devices. It loads no model.

    Args:
        model: MODEL, which may also name a recipe or a deploy file.
        backend: The deployment's platform. A stage may name another.
        kinds_of: Tells the kinds of a model's stages. It may reach the network, so it is called
            last, and only for a model whose kind nothing states.
        device_count: How many devices the platform has here, or None if its hardware is absent.
        command_line: Diffusion stages plan their memory, unless told otherwise.
        count_of: Gives `device_count` for a stage's own platform.
    """
    chains, model = documents.load(model, deploy)
    shared_arguments = stage_layers.shared_argument_layer(arguments)
    override_entries = stage_layers.override_entries(arguments)
    kinds_of = cache(kinds_of)
    all_arguments = [shared_arguments.values, *(entry for _, entry in override_entries)]
    chains = [*implied_stages(chains, model, all_arguments, kinds_of), *chains]
    top = documents.top_level(chains)

    overrides = stage_layers.override_layers(override_entries, stage_layers.stage_ids(chains))
    placed = {
        stage_id: _find_platform(chains, stage_id, shared_arguments, its_overrides, backend)
        for stage_id, its_overrides in overrides.items()
    }
    written = {stage_id: flattened(stage.layers) for stage_id, stage in placed.items()}
    inputs = topology.connect(written, top)
    # In a `pipeline` that we do not know, a stage's kind need not be the one its model suggests.
    is_known = not top.get("pipeline") or documents.is_known_pipeline(top["pipeline"])
    identities = identify(written, model, kinds_of if is_known else None)
    kinds = {stage_id: identity.get("kind") for stage_id, identity in identities.items()}
    keys_in_use = frozenset().union(*map(keys.keys_of, kinds.values()))
    hidden_state_sources = topology.hidden_state_sources(kinds, inputs)

    stages = []
    for stage_id in inputs:
        stage, identity = placed[stage_id], identities[stage_id]
        identity.source = _declaration_of(chains, stage_id)
        implied_layers = [_ON_RAY] if arguments.get("ray_address") else []
        if stage_id in hidden_state_sources:
            implied_layers.append(_GIVES_HIDDEN_STATES)
        resolved = StageValues(
            identity,
            [*implied_layers, *stage.layers],
            stage.backend,
            keys_in_use=keys_in_use,
            command_line=command_line,
        )
        values = Table.of({"stage_id": stage_id}, identity.source)
        values.put("platform", stage.backend.name, stage.platform_source)
        values = values.merged(resolved.values).merged(_input_keys(inputs[stage_id]))

        is_on_other_platform = stage.backend is not backend
        if values[keys.EXECUTOR] == "ray":
            visible = None  # The devices are the cluster's, and are counted when it is joined.
        else:
            visible = count_of(stage.backend.name) if is_on_other_platform else device_count
        stages.append(
            _with_devices(
                values, resolved.not_applying, stage.backend, visible, is_on_other_platform
            )
        )

    top_values = _top_level_values(top, arguments.get("async_chunk"))
    return Deployment(
        platform=backend.name,
        stages=tuple(stages),
        ray_address=arguments.get("ray_address"),
        async_chunk=top_values["async_chunk"],
        values=Frozen(plain(top_values.without(["async_chunk"]))),
        sources=Frozen(top_values.sources),
    )


def _find_platform(
    chains: list[documents.Chain],
    stage_id: int,
    arguments: Layer,
    overrides: list[Layer],
    backend: Backend,
) -> _StageOnPlatform:
    """Returns a stage on the platform that it states, or else on the deployment's `backend`.

    The overlay for the deployment's platform may move the stage. The overlay for the platform that
    it moves to then applies instead, and must not move it again.
    """

    def layers_on(platform: str) -> list[Layer]:
        files = stage_layers.file_layers(chains, stage_id, platform)
        return stage_layers.without_nulls([*files, arguments, *overrides])

    def stated_platform(layers: list[Layer]) -> Table:
        # The `platform` argument names the deployment's platform, not the stage's.
        return flattened(
            layer.only(["platform"]) for layer in layers if not layer.is_for_all_stages
        )

    layers = layers_on(backend.name)
    named = stated_platform(layers)
    if not named:
        requested = flattened([variable_layer(["platform"]), arguments.only(["platform"])])
        source = requested.sources.get("platform", implied(""))
        return _StageOnPlatform(backend, source.reworded("the deployment's"), layers)

    source = named.sources["platform"]
    if named["platform"] != backend.name:
        with located(source):
            backend = record_of(named["platform"])
        layers = layers_on(backend.name)
        named_there = stated_platform(layers)
        named_without_overlay = stated_platform(layers_on(""))
        if named_there not in ({}, named, named_without_overlay):
            raise named_there.sources["platform"].refusal(
                f"The overlay for {backend.name} moves a stage that {source} has moved there. "
                "Remove one of them."
            )
    return _StageOnPlatform(backend, source, layers)


def _with_devices(
    values: Table,
    not_applying: list[str],
    backend: Backend,
    visible: int | None,
    is_on_other_platform: bool,
) -> StageConfig:
    on_cpu = backend.device_type == "cpu"
    ranks = Parallel.of_stage(values).size
    replicas = devices.assign(values, on_cpu, visible, ranks)
    in_process = devices.shares_process(values, replicas, on_cpu, ranks, is_on_other_platform)
    return StageConfig.from_keys(
        values, replicas=replicas, in_process=in_process, not_applying=not_applying
    )


def _declaration_of(chains: list[documents.Chain], stage_id: int) -> Source:
    """Returns where a stage is first named."""
    for entry in documents.stage_entries(*documents.files_of(chains)):
        if entry["stage_id"] == stage_id:
            return entry.sources["stage_id"]
    return CORE


def _input_keys(inputs: Table) -> Table:
    """Returns a stage's edges as keys, whose source lists every place that states one."""
    stated = list(dict.fromkeys(source for source in inputs.sources.values() if source is not CORE))
    source = stated[0].reworded(", ".join(stated)) if stated else CORE
    return Table.of({"inputs": list(inputs), "input_connectors": connector_keys(inputs)}, source)


def _top_level_values(top: Table, async_chunk: object) -> Table:
    values = Table()
    for key in _TOP_LEVEL_KEYS:
        if top.get(key) is None:
            values.put(key, DeployFile.model_fields[key].default, CORE)
        else:
            values.put(key, top[key], top.sources[key])
    if async_chunk is not None:
        values.put("async_chunk", async_chunk, ARGUMENT)
    return values
