"""The stage graph: checks that its edges fit, and gives each stage its part of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omni_core.api import Audio, Chunk, InputError, Request, Tensors, Text
from omni_core.config.deploy.interfaces import Interface, mismatches
from omni_core.config.deploy.resolved import SHARED_MEMORY
from omni_core.options.checks import MAX_SEED, clean_options, whole_number
from omni_core.plugin.errors import unknown
from omni_core.runtime.executors.base import ExecutorTask, StageInfo
from omni_core.runtime.pipe import Pipe
from omni_core.runtime.pool import Pool
from omni_core.runtime.preflight import interface_of


@dataclass(frozen=True, kw_only=True)
class StageTask:
    """One stage's part in one request."""

    pool: Pool
    task: ExecutorTask
    inputs: Sequence[int]
    readers: Sequence[Pool]
    shows: bool
    """Its chunks are part of the result."""
    hears: bool
    """Its text is a transcript that a later stage answers."""
    feed: Pipe | None = None
    """The caller's live input, for a full-duplex stage."""


def check_edges(pools: Mapping[int, Pool]) -> None:
    for pool in pools.values():
        if pool.info.full_duplex and len(pools) > 1:
            raise InputError(f"{pool.title} is full-duplex, so runs alone. Remove the others.")
    stages = [pool.config for pool in pools.values()]
    interfaces = {stage_id: _interface(pool.info) for stage_id, pool in pools.items()}
    for mismatch in mismatches(stages, interfaces):
        raise InputError(mismatch)


def _interface(info: StageInfo) -> Interface:
    return interface_of(info.takes, info.makes, info.options, info.reads_own_defaults)


def default_seeds(pools: Mapping[int, Pool]) -> dict[Pool, int]:
    """Of the stages that state one."""
    seeds = {pool: _stated(pool).get("seed") for pool in pools.values()}
    return {p: whole_number("seed", s, 0, MAX_SEED) for p, s in seeds.items() if s is not None}


def stage_tasks(everyone: Mapping[int, Pool], request: Request) -> list[StageTask]:
    """A request with no input skips a first stage that only listens."""
    pools, skipped = dict(everyone), next(iter(everyone))
    if request.input is None and len(pools) > 1 and pools[skipped].info.takes == (Audio,):
        del pools[skipped]
    given = dict(request.options)
    if any(pool.info.makes is Text for pool in pools.values()) and "modalities" in given:
        pools = _making(pools, given.pop("modalities"))
    options, legs = _share(list(pools.values()), given), []
    for position, (stage_id, pool) in enumerate(pools.items()):
        inputs = [own for own in pool.config.inputs if own in pools]
        readers = [other for other in pools.values() if stage_id in other.config.inputs]
        if any(_thinks_for(pool, reader) for reader in readers):
            options[pool]["modalities"] = ("text", "audio")
        own, makes = replace(request, options=_defaults(pool) | options[pool]), pool.info.makes
        if inputs:
            is_told = any(pools[source].info.makes is Text for source in inputs)
            prompt = None if is_told or not issubclass(Text, pool.info.takes) else request.prompt
            own = replace(own, prompt=prompt, input=None, upstream=())
        is_last = all(
            later.info.makes is not makes for later in list(pools.values())[position + 1 :]
        )
        shows = not readers or (is_last and makes not in (Tensors, Chunk))
        hears = not shows and makes is Text and pool.info.takes == (Audio,)
        parcels = {
            reader.config.stage_id: reader.info.takes
            for reader in readers
            if reader.config.inputs[stage_id].name != SHARED_MEMORY
            or (pool.config.on_ray and reader.config.on_ray)
        }
        is_read = len(parcels) < len(readers)
        private = (Tensors,) if parcels and not is_read else ()
        task = ExecutorTask(
            request=own, parcels=parcels, plain=shows or hears or is_read, private=private
        )
        legs.append(
            StageTask(
                pool=pool, task=task, inputs=inputs, readers=readers, shows=shows, hears=hears
            )
        )
    return legs


def _making(pools: dict[int, Pool], modalities: object) -> dict[int, Pool]:
    """For text alone, the stages as far as the last that writes."""
    asked = [modalities] if isinstance(modalities, str) else modalities
    made = [pool.info.makes for pool in pools.values()]
    known = ["text", "audio"] if Audio in made else ["text"]
    if not (isinstance(asked, list | tuple) and asked and all(own in known for own in asked)):
        raise InputError(f"`modalities` must be a list from {known}, not {modalities!r:.80}.")
    if "audio" in asked:
        return pools
    return dict(list(pools.items())[: len(made) - made[::-1].index(Text)])


def _thinks_for(source: Pool, reader: Pool) -> bool:
    """A stage that reads `modalities` also makes `Tensors`, when it is asked for audio."""
    return "modalities" in (source.info.options or ()) and reader.info.takes == (Tensors,)


def _share(pools: Sequence[Pool], options: Mapping[str, object]) -> dict[Pool, dict[str, object]]:
    shares: dict[Pool, dict[str, object]] = {pool: {} for pool in pools}
    for name, value in options.items():
        takers = [pool for pool in pools if name in (pool.info.options or ())]
        if not (takers := takers or [pool for pool in pools if pool.info.options is None]):
            raise unknown("option", name, {n for pool in pools for n in pool.info.options or ()})
        for pool in takers:
            shares[pool][name] = value
    return shares


def _stated(pool: Pool) -> Mapping[str, Any]:
    return pool.config.values.get("default_sampling_params") or {}


def _defaults(pool: Pool) -> dict[str, Any]:
    if pool.info.reads_own_defaults:
        return {}
    return clean_options({**_stated(pool), "seed": None})
