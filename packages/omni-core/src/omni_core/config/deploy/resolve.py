"""From a model, a deploy file and arguments to the one value that the runtime reads."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, partial
from importlib import metadata
from typing import cast

from omni_core.config.deploy import devices, documents, layers, schema, topology
from omni_core.config.deploy.parts import KindsOf, implied_stages
from omni_core.config.deploy.resolved import Deployment, StageConfig, Supervision
from omni_core.config.deploy.runnable import refuse_unrunnable
from omni_core.config.deploy.stage_settings import CORE
from omni_core.config.deploy.stage_values import keys_of, resolve_values
from omni_core.config.parallel import Parallel
from omni_core.config.settings import ARGUMENT
from omni_core.config.table import Table, at, plain
from omni_core.config.values import Frozen
from omni_core.plugin import Backend
from omni_core.plugin.choice import record_of
from omni_core.plugin.errors import InputError, unknown
from omni_core.plugin.families import installed_families, installed_topologies

__all__ = ["refuse_unrunnable", "resolve_deployment"]

_TOP_LEVEL = ("pipeline", "async_chunk", "session_mode", "duplex_session")
_EXECUTOR = "distributed_executor_backend"
_DEPLOYMENTS = "the deployment's"
_ON_RAY = layers.Layer(Table.of({_EXECUTOR: "ray"}, "implied by the Ray address"), "top")
_FOR_TALKER = layers.Layer(
    Table.of({"engine": "embedded"}, "the only one that gives a Talker its hidden states"), "stage"
)


def resolve_deployment(
    model: str | None,
    deploy: str | os.PathLike[str] | None,
    arguments: Mapping[str, object],
    backend: Backend,
    *,
    kinds_of: KindsOf,
    device_count: int | None,
    command_line: bool = False,
    count_of: Callable[[str], int | None] = lambda platform: None,
) -> Deployment:
    """`device_count` is None for hardware that is absent, and `count_of` gives it for a stage's own
    platform. `kinds_of` may reach the network."""
    if not isinstance(deploy, str | os.PathLike | None):
        raise InputError(f"`deploy` must be the path of a deploy file, not {deploy!r:.80}.")
    if model is None and deploy is None:
        raise InputError(
            "Give a model (a Hugging Face id or a folder), a deploy file, or a recipe: "
            f"{', '.join(documents.recipes())}."
        )
    chains, model = documents.load(model, None if deploy is None else os.fspath(deploy))
    kinds_of = cache(kinds_of)
    chains = [*implied_stages(chains, model, arguments, kinds_of), *chains]
    top, ids = documents.top_level(chains), layers.stage_ids(chains)
    shared, overrides = layers.from_arguments(arguments, ids)
    below = [_ON_RAY] if arguments.get("ray_address") else []

    def stack_of(number: int, platform: str) -> list[layers.Layer]:
        files = layers.from_files(chains, number, platform)
        return [*below, *layers.without_nulls([*files, shared, *overrides.get(number, [])])]

    stacks, backends = {}, {}
    for number in ids:
        stacks[number], backends[number] = _on_own_platform(partial(stack_of, number), backend)
    said = {number: layers.flattened(stack) for number, stack in stacks.items()}
    inputs = topology.connect(said, top)
    # A topology that we do not know gives its stages their kinds; the model does not.
    foreign = top.get("pipeline") not in (None, *documents.recipes(), *installed_topologies())
    identities = _identities(said, model, None if foreign else kinds_of)
    for talker in (n for n, own in identities.items() if own.get("kind") == "talker"):
        for source in inputs[talker]:
            if identities[source].get("kind") == "text":
                stacks[source].insert(0, _FOR_TALKER)
    taken = frozenset().union(*(keys_of(own.get("kind")) for own in identities.values()))
    stages = []
    for number, reads in inputs.items():
        identity, kind = identities[number], identities[number].get("kind")
        record = backends[number]
        own, settings, idle = resolve_values(stacks[number], kind, record, taken, command_line)
        values = Table.of({"stage_id": number}, _declared(chains, number))
        place = said[number].places.get("platform", _DEPLOYMENTS)
        values.put("platform", record.name, _DEPLOYMENTS if place == ARGUMENT else place)
        values = values.merged(own).merged(identity).merged(_edges(reads))
        on_cpu, on_ray = record.device_type == "cpu", values[_EXECUTOR] == "ray"
        is_foreign = record is not backend
        # On Ray the devices are the cluster's, and are counted when it is joined.
        count = None if on_ray else count_of(record.name) if is_foreign else device_count
        parallel = Parallel.of(values["parallel_config"] if kind == "diffusion" else {})
        replicas = devices.assign(values, on_cpu, count, parallel.size)
        stage = StageConfig(
            stage_id=number,
            kind=kind,
            model=values["model"],
            inputs=Frozen(reads),
            replicas=replicas,
            parallel=parallel,
            platform=record.name,
            in_process=devices.shares_process(values, replicas, on_cpu, parallel.size, is_foreign),
            on_ray=on_ray,
            env=Frozen(values["env"]),
            supervision=Supervision(**values.only(schema.SUPERVISION)),
            settings=settings,
            values=Frozen(values),
            sources=Frozen(values.places),
            not_applying=tuple(idle),
        )
        stages.append(stage)
    own = _top_level(top, arguments.get("async_chunk"))
    return Deployment(
        platform=backend.name,
        stages=tuple(stages),
        ray_address=cast("str | None", arguments.get("ray_address")),
        async_chunk=own.pop("async_chunk"),
        values=Frozen(plain(own), sources=Frozen(own.places)),
    )


def _on_own_platform(
    stack_for: Callable[[str], list[layers.Layer]], backend: Backend
) -> tuple[list[layers.Layer], Backend]:
    """A stage's `platform` beats the deployment's, and is read with the deployment's overlay."""

    def named(stack: list[layers.Layer]) -> Table:
        stated = [layer for layer in stack if layer.scope != "argument"]
        return layers.flattened(stated).only(["platform"])

    own = named(stack := stack_for(backend.name))
    if own and own["platform"] != backend.name:
        with at(own.places["platform"]):
            backend = record_of(own["platform"])
        further = named(stack := stack_for(backend.name))
        if further not in ({}, own, named(stack_for(""))):
            raise InputError(
                f"{further.places['platform']}: The overlay for {backend.name} moves a stage "
                f"that {own.places['platform']} has moved there. Remove one of them."
            )
    return [*stack, layers.Layer(own, "override")], backend


def _identities(
    said: Mapping[int, Table], model: str | None, kinds_of: KindsOf | None
) -> dict[int, Table]:
    """Each stage's model and kind."""
    found = {number: stage.only(["model", "kind"]) for number, stage in said.items()}
    if model is not None:
        is_one = len({own.get("model") for own in found.values()}) == 1
        takers = [own for own in found.values() if "model" not in own or is_one]
        if not takers:
            raise InputError(
                f"Every stage has a model of its own, so none takes {model!r}. Leave it out, or "
                """say which: --stage-overrides '{"1": {"model": "..."}}'."""
            )
        for own in takers:
            own.put("model", model, ARGUMENT)
    for own in found.values():
        if "kind" in own and own["kind"] not in schema.KINDS:
            known = {*schema.KINDS, *metadata.entry_points(group="omni.stages").names}
            known.update(kind for family in installed_families() for kind in family.record.stages)
            if own["kind"] not in known:
                raise InputError(f"{own.places['kind']}: {unknown('kind', own['kind'], known)}")
    earlier: list[str | None] = []
    for number, own in found.items():
        if "kind" not in own and "model" in own and kinds_of:
            kinds = kinds_of(own["model"], said[number].get("revision"))
            own.put("kind", kinds[earlier.count(own["model"]) % len(kinds)], "the model's files")
        earlier.append(own.get("model"))
    return found


def _declared(chains: list[documents.Chain], number: int) -> str:
    entries = (entry for chain in chains for file in chain for entry in documents.entries(file))
    return next((e.places["stage_id"] for e in entries if e["stage_id"] == number), CORE)


def _edges(reads: Table) -> Table:
    connectors = {f"from_stage_{source}": asdict(connector) for source, connector in reads.items()}
    place = ", ".join(dict.fromkeys(filter(None, reads.places.values()))) or CORE
    return Table.of({"inputs": list(reads), "input_connectors": connectors}, place)


def _top_level(top: Table, async_chunk: object) -> Table:
    values = Table.of(
        {key: schema.DeployFile.model_fields[key].default for key in _TOP_LEVEL}, CORE
    )
    values = values.merged(top.only([key for key in _TOP_LEVEL if top.get(key) is not None]))
    if async_chunk is not None:
        values.put("async_chunk", async_chunk, ARGUMENT)
    return values
