"""Checks that the edges between stages fit, and gives each stage its part of a request.

Every mapping of pools here is by stage id, in running order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from omni_core.api import Audio, Chunk, InputError, Request, Tensors, Text
from omni_core.config.deploy.interfaces import Interface, mismatches
from omni_core.config.deploy.resolved import SHARED_MEMORY
from omni_core.options.checks import clean_options, whole_number
from omni_core.options.request import MAX_SEED
from omni_core.plugin.errors import unknown
from omni_core.runtime.executors.base import ExecutorTask, StageInfo
from omni_core.runtime.pipe import Pipe
from omni_core.runtime.pool import Pool
from omni_core.runtime.preflight import interface_of


@dataclass(frozen=True, kw_only=True)
class StageTask:
    """A StageTask is one stage's part in one request."""

    pool: Pool
    executor_task: ExecutorTask
    inputs: Sequence[int]
    """The ids of the stages that it reads."""
    readers: Sequence[Pool]
    makes_output: bool
    """Whether its chunks are part of the result."""
    makes_transcript: bool
    """Whether its text is a transcript that a later stage answers."""
    feed: Pipe | None = None
    """The caller's live input, for a full-duplex stage."""

    @property
    def stage_id(self) -> int:
        """Is the id of its stage."""
        return self.pool.config.stage_id

    @property
    def request(self) -> Request:
        """Is the request as its stage will see it, before any upstream chunk."""
        return self.executor_task.request

    def with_samples(self, n: int, seed: int) -> Self:
        """Returns a copy that makes `n` samples, from this seed on."""
        request = replace(self.request, n=n, seed=seed)
        return replace(self, executor_task=replace(self.executor_task, request=request))

    def unchecked(self) -> Self:
        """Returns a copy whose stage checks the request when it comes to run it."""
        return replace(self, executor_task=replace(self.executor_task, is_checked=False))


class PipelineRun(NamedTuple):
    """A PipelineRun is one pass through the stages, for one prompt or one sample of it."""

    position: int
    """The position of its prompt in the call."""
    first_sample: int
    tasks: Sequence[StageTask]
    """Each stage's task, in running order."""

    @property
    def sample_count(self) -> int:
        """Is the number of samples that it makes."""
        return self.tasks[0].request.n


def check_edges(pools: Mapping[int, Pool]) -> None:
    """Raises `InputError` unless each started stage takes what the stages before it make."""
    for pool in pools.values():
        if pool.info.full_duplex and len(pools) > 1:
            raise InputError(f"{pool.title} is full-duplex, so runs alone. Remove the others.")
    stages = [pool.config for pool in pools.values()]
    interfaces = {stage_id: _interface(pool.info) for stage_id, pool in pools.items()}
    mismatch = next(iter(mismatches(stages, interfaces)), None)
    if mismatch is not None:
        raise InputError(mismatch)


def default_seeds(pools: Mapping[int, Pool]) -> dict[Pool, int]:
    """Returns the seed of each stage that has one in its `default_sampling_params`."""
    seeds = {}
    for pool in pools.values():
        seed = _default_sampling_params(pool).get("seed")
        if seed is not None:
            seeds[pool] = whole_number("seed", seed, 0, MAX_SEED)
    return seeds


def stage_tasks(all_pools: Mapping[int, Pool], request: Request) -> list[StageTask]:
    """Returns a task for each stage that the request needs, with the options that it reads."""
    pools = dict(all_pools)
    first_id = next(iter(pools))
    if request.input is None and len(pools) > 1 and pools[first_id].info.takes == (Audio,):
        del pools[first_id]  # It only listens, and there is nothing to hear.
    options = dict(request.options)
    if "modalities" in options and any(pool.info.makes is Text for pool in pools.values()):
        pools = _pools_for_modalities(pools, options.pop("modalities"))
    options_by_pool = _distribute_options(list(pools.values()), options)
    return [_task_for(pool, pools, request, options_by_pool[pool]) for pool in pools.values()]


def _task_for(
    pool: Pool, pools: Mapping[int, Pool], request: Request, options: Mapping[str, object]
) -> StageTask:
    stage_id = pool.config.stage_id
    inputs = [source for source in pool.config.inputs if source in pools]
    readers = [other for other in pools.values() if stage_id in other.config.inputs]

    options = _default_options(pool) | dict(options)
    if any(_needs_hidden_states(reader, pool) for reader in readers):
        options["modalities"] = ("text", "audio")
    request = replace(request, options=options)
    if inputs:
        # The caller's prompt reaches a later stage only if no stage before it writes one.
        gets_text = any(pools[source].info.makes is Text for source in inputs)
        keeps_prompt = not gets_text and issubclass(Text, pool.info.takes)
        prompt = request.prompt if keeps_prompt else None
        request = replace(request, prompt=prompt, input=None, upstream=())

    makes_output = not readers or _is_last_to_make_its_medium(pool, pools)
    makes_transcript = not makes_output and pool.info.makes is Text and pool.info.takes == (Audio,)
    connector_readers = {
        reader.config.stage_id: reader.info.takes
        for reader in readers
        if _has_connector(pool, reader)
    }
    has_direct_reader = len(connector_readers) < len(readers)
    executor_task = ExecutorTask(
        request=request,
        connector_readers=connector_readers,
        emits_chunks=makes_output or makes_transcript or has_direct_reader,
        connector_only=(Tensors,) if connector_readers and not has_direct_reader else (),
    )
    return StageTask(
        pool=pool,
        executor_task=executor_task,
        inputs=inputs,
        readers=readers,
        makes_output=makes_output,
        makes_transcript=makes_transcript,
    )


def _interface(info: StageInfo) -> Interface:
    return interface_of(info.takes, info.makes, info.options, info.reads_own_defaults)


def _is_last_to_make_its_medium(pool: Pool, pools: Mapping[int, Pool]) -> bool:
    """Returns whether it makes text, sound or pictures, and no later stage makes the same."""
    makes = pool.info.makes
    if makes in (Tensors, Chunk):
        return False
    makers = [other for other in pools.values() if other.info.makes is makes]
    return makers[-1] is pool


def _has_connector(source: Pool, reader: Pool) -> bool:
    """Returns whether the chunks on this edge go by a connector, and not through the driver."""
    is_named = reader.config.inputs[source.config.stage_id].name != SHARED_MEMORY
    return is_named or (source.config.on_ray and reader.config.on_ray)


def _pools_for_modalities(pools: dict[int, Pool], modalities: object) -> dict[int, Pool]:
    """Returns the stages that are needed. For text alone, they end at the last that writes."""
    wanted = [modalities] if isinstance(modalities, str) else modalities
    made = [pool.info.makes for pool in pools.values()]
    known = ["text", "audio"] if Audio in made else ["text"]
    if not (isinstance(wanted, list | tuple) and wanted and all(name in known for name in wanted)):
        raise InputError(f"`modalities` must be a list from {known}, not {modalities!r:.80}.")
    if "audio" in wanted:
        return pools
    last_writer = max(position for position, makes in enumerate(made) if makes is Text)
    return dict(list(pools.items())[: last_writer + 1])


def _needs_hidden_states(reader: Pool, source: Pool) -> bool:
    """A stage that reads `modalities` makes `Tensors` too, but only when it is asked for audio."""
    return _names_option(source, "modalities") and reader.info.takes == (Tensors,)


def _names_option(pool: Pool, name: str) -> bool:
    return name in (pool.info.options or ())


def _distribute_options(
    pools: Sequence[Pool], options: Mapping[str, object]
) -> dict[Pool, dict[str, object]]:
    """Gives each option to the stages that name it, or else to those that take any option."""
    options_by_pool: dict[Pool, dict[str, object]] = {pool: {} for pool in pools}
    for name, value in options.items():
        takers = [pool for pool in pools if _names_option(pool, name)]
        if name == "lora" and any(pool.config.kind == "diffusion" for pool in pools):
            # A LoRA fits only one model. A language model's is then a key of its stage.
            takers = [pool for pool in takers if pool.config.kind != "text"]
        if not takers:
            takers = [pool for pool in pools if pool.info.options is None]
        if not takers:
            known = {known for pool in pools for known in pool.info.options or ()}
            raise unknown("option", name, known)
        for pool in takers:
            options_by_pool[pool][name] = value
    return options_by_pool


def _default_sampling_params(pool: Pool) -> Mapping[str, Any]:
    return pool.config.values.get("default_sampling_params") or {}


def _default_options(pool: Pool) -> dict[str, Any]:
    if pool.info.reads_own_defaults:
        return {}
    return clean_options({**_default_sampling_params(pool), "seed": None})
