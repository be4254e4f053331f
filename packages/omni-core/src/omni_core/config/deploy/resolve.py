"""Resolves a model, a deploy file and arguments into the `Deployment` that the runtime reads."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from omni_core.config import keys
from omni_core.config.deploy import devices, documents, several, stage_layers, topology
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
from omni_core.plugin.errors import unknown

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


@dataclass
class _Outline:
    """A model's stages, by the ids that they have when it is alone, before their keys resolve."""

    top: Table
    placed: dict[int, _StageOnPlatform]
    inputs: dict[int, Table]
    """In running order."""
    identities: dict[int, Table]
    first_id: int
    """It is added to each id, where other models come before this one."""

    @property
    def kinds(self) -> dict[int, str | None]:
        return {stage_id: identity.get("kind") for stage_id, identity in self.identities.items()}

    @property
    def keys_in_use(self) -> frozenset[str]:
        return frozenset().union(*map(keys.keys_of, self.kinds.values()))


def resolve_deployment(
    model: str | several.SeveralModels | None,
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
        model: MODEL, which may also name a recipe or a deploy file, or several of those.
        backend: The deployment's platform. A stage may name another.
        kinds_of: Tells the kinds of a model's stages. It may reach the network, so it is called
            last, and only for a model whose kind nothing states.
        device_count: How many devices the platform has here, or None if its hardware is absent.
        command_line: Diffusion stages plan their memory, unless told otherwise.
        count_of: Gives `device_count` for a stage's own platform.
    """
    resolver = _Resolver(arguments, backend, kinds_of, device_count, command_line, count_of)
    if isinstance(model, several.SeveralModels):
        return resolver.resolve_several(model, deploy)
    outline = resolver.outline(model, deploy)
    return resolver.finish(outline, outline.keys_in_use)


class _Resolver:
    """Resolves in two steps, since an argument is refused only if no model's stage has its key."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        backend: Backend,
        kinds_of: KindsOf,
        device_count: int | None,
        command_line: bool,
        count_of: Callable[[str], int | None],
    ) -> None:
        self._arguments = arguments
        self._shared_arguments = stage_layers.shared_argument_layer(arguments)
        self._overrides = stage_layers.override_entries(arguments)
        self._backend = backend
        self._kinds_of = cache(kinds_of)
        self._device_count = device_count
        self._command_line = command_line
        self._count_of = count_of

    def resolve_several(self, models: several.SeveralModels, deploy: object) -> Deployment:
        """Resolves each model as if it were alone, but numbers its stages after the last one's."""
        several.check_arguments(models, deploy, self._arguments, self._overrides)
        outlines, stage_ids = [], [-1]
        for model in models:
            outline = self.outline(model, None, first_id=max(stage_ids) + 1)
            outlines.append(outline)
            stage_ids += [outline.first_id + stage_id for stage_id in outline.inputs]
        stage_layers.override_layers(self._overrides, sorted(stage_ids[1:]))  # It checks their ids.
        keys_in_use = frozenset().union(*(outline.keys_in_use for outline in outlines))
        parts = [self.finish(outline, keys_in_use) for outline in outlines]
        return several.joined(models, parts)

    def outline(self, model: str | None, deploy: object, first_id: int | None = None) -> _Outline:
        """Finds a model's stages. `first_id` is given for one of several models."""
        chains, model = documents.load(model, deploy)
        entries = self._overrides_of([0], first_id)
        all_arguments = [self._shared_arguments.values, *(entry for _, entry in entries)]
        chains = [*implied_stages(chains, model, all_arguments, self._kinds_of), *chains]
        top = documents.top_level(chains)

        stage_ids = stage_layers.stage_ids(chains)
        overrides = stage_layers.override_layers(self._overrides_of(stage_ids, first_id), stage_ids)
        placed = {
            stage_id: _find_platform(chains, stage_id, self._shared_arguments, its, self._backend)
            for stage_id, its in overrides.items()
        }
        written = {stage_id: flattened(stage.layers) for stage_id, stage in placed.items()}
        inputs = topology.connect(written, top)
        # In an unknown `pipeline`, a stage's kind need not be the one its model suggests.
        is_known = not top.get("pipeline") or documents.is_known_pipeline(top["pipeline"])
        if not is_known and first_id is not None:
            raise top.sources["pipeline"].refusal(
                unknown("pipeline", top["pipeline"], documents.recipes())
            )
        identities = identify(written, model, self._kinds_of if is_known else None)
        for stage_id, identity in identities.items():
            identity.source = _declaration_of(chains, stage_id)
        return _Outline(top, placed, inputs, identities, first_id or 0)

    def finish(self, outline: _Outline, keys_in_use: frozenset[str]) -> Deployment:
        """Resolves the keys of a model's stages. `keys_in_use` are those of any model's stages."""
        stages = [self._stage(outline, stage_id, keys_in_use) for stage_id in outline.inputs]
        top_values = _top_level_values(outline.top, self._arguments.get("async_chunk"))
        return Deployment(
            platform=self._backend.name,
            stages=tuple(stages),
            ray_address=self._arguments.get("ray_address"),
            async_chunk=top_values["async_chunk"],
            values=Frozen(plain(top_values.without(["async_chunk"]))),
            sources=Frozen(top_values.sources),
        )

    def _overrides_of(
        self, stage_ids: Sequence[int], first_id: int | None
    ) -> list[tuple[object, Table]]:
        """Returns a model's overrides, by the ids that its stages have when it is alone."""
        if first_id is None:
            return self._overrides
        own_ids = {str(first_id + stage_id): stage_id for stage_id in stage_ids}
        return [
            (own_ids[str(name)], keys) for name, keys in self._overrides if str(name) in own_ids
        ]

    def _stage(self, outline: _Outline, stage_id: int, keys_in_use: frozenset[str]) -> StageConfig:
        stage, identity = outline.placed[stage_id], outline.identities[stage_id]
        implied_layers = [_ON_RAY] if self._arguments.get("ray_address") else []
        if stage_id in topology.hidden_state_sources(outline.kinds, outline.inputs):
            implied_layers.append(_GIVES_HIDDEN_STATES)
        resolved = StageValues(
            identity,
            [*implied_layers, *stage.layers],
            stage.backend,
            keys_in_use=keys_in_use,
            command_line=self._command_line,
        )
        values = Table.of({"stage_id": outline.first_id + stage_id}, identity.source)
        values.put("platform", stage.backend.name, stage.platform_source)
        input_keys = _input_keys(outline.inputs[stage_id], outline.first_id)
        values = values.merged(resolved.values).merged(input_keys)

        is_on_other_platform = stage.backend is not self._backend
        if values[keys.EXECUTOR] == "ray":
            visible = None  # The devices are the cluster's, and are counted when it is joined.
        elif is_on_other_platform:
            visible = self._count_of(stage.backend.name)
        else:
            visible = self._device_count
        return _with_devices(
            values, resolved.not_applying, stage.backend, visible, is_on_other_platform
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


def _input_keys(inputs: Table, first_id: int) -> Table:
    """Returns a stage's edges as keys, whose source lists every place that states one."""
    stated = list(dict.fromkeys(source for source in inputs.sources.values() if source is not CORE))
    source = stated[0].reworded(", ".join(stated)) if stated else CORE
    edges = {first_id + producer: connector for producer, connector in inputs.items()}
    return Table.of({"inputs": list(edges), "input_connectors": connector_keys(edges)}, source)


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
