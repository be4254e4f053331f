"""Provides `Omni`, a running model or pipeline that answers requests."""

import gc
import os
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

from omni_core.api import Chunk, InputError, OmniError, Request
from omni_core.checkpoints.loaded import is_pipeline, name_of
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import Deployment
from omni_core.config.deploy.runnable import refuse_unrunnable
from omni_core.config.deploy.several import SeveralModels, one_or_several
from omni_core.config.settings import requested_platform
from omni_core.integrations import routing
from omni_core.integrations.explain import KernelReport, kernel_reports, routes
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.selection import Route, Selector
from omni_core.plugin.choice import record_of
from omni_core.plugin.discovery import REFERENCE_NAME
from omni_core.runtime.executors.placement import visible_cores
from omni_core.runtime.graph import PipelineRun
from omni_core.runtime.loaded_pipeline import with_loaded_pipeline
from omni_core.runtime.pipeline import Pipeline, Prompts
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.reports import stage_reports
from omni_core.runtime.request_group import CANCELLED, RequestGroup
from omni_core.runtime.result import Result, collect
from omni_core.runtime.several_inputs import is_list_of_inputs, output_stems
from omni_core.runtime.sleep import DEFAULT_LEVEL, DEFAULT_TIMEOUT, SleepAck, StageIds
from omni_core.runtime.threads import run_from_finalizer

_pipelines: "weakref.WeakKeyDictionary[Omni, Pipeline]" = weakref.WeakKeyDictionary()
"""This serves `pipeline_of`, so that `Omni` needs no public attribute for its pipeline."""
_sources: "weakref.WeakKeyDictionary[Omni, tuple[str | None, str | None]]" = (
    weakref.WeakKeyDictionary()
)


class Omni:
    """Starts a model (a Hugging Face id, a folder or a file), a recipe, or a deploy file's stages.

    The model may also be a diffusers pipeline that is loaded, which is then optimized in place.

    Settings are `platform`, `dtype`, `attention`, `graph_capture`, `offload`, `max_memory`,
    `vae_tiling`, `lora`, `cache`, `quantization`, `trust_remote_code`, `allow_pickle`,
    `stage_overrides`, `ray_address`, and any key of a stage in a deploy file. Requests from several
    threads are batched where they can be.
    """

    def __init__(self, model: Any = None, *, deploy: Any = None, **settings: Any) -> None:
        self._take_over(_start_pipeline(model, deploy, settings))
        _sources[self] = (_text_of(model), _text_of(deploy))

    def generate(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> list[Result]:
        """Returns a list with one result for each prompt, each holding `n` samples.

        A list of recordings to transcribe, or of text files to read aloud, gives a result for each.

        Sample i draws from `torch.Generator("cpu").manual_seed(seed + i)`. Each option, such as
        `max_tokens`, `voice` or `num_inference_steps`, goes to the stages that read it.
        """
        seed, runs = self._runtime.prepare_prompts(prompt, input, n, seed, options)
        with closing(ChunkStream(self, runs)) as stream:
            chunks = list(stream)
        assert stream.group is not None
        files_read = self._runtime.files_read_for(input, options)
        stems = output_stems(runs) if is_list_of_inputs(input) else None
        return collect(chunks, seed, stream.group.timings, files_read, stems)

    def stream(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Chunk]:
        """Yields the chunks of what `generate` would make. Closing it stops within a step."""
        _, runs = self._runtime.prepare_prompts(prompt, input, n, seed, options)
        return ChunkStream(self, runs)

    def sleep(
        self,
        stage_ids: StageIds = None,
        level: int = DEFAULT_LEVEL,
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> list[SleepAck]:
        """Frees the devices of these stages, or of all, once their requests have ended.

        Level 1 keeps the weights on the host, for a quick wake. Level 2 closes the stages. From
        this call until `wake_up`, a new request that needs one of them raises `StageAsleepError`.

        Raises:
            StillBusyError: The requests did not end in `timeout` seconds. They go on, and no stage
                is put to sleep.
        """
        return self._runtime.sleep_control.sleep(stage_ids, level, timeout).result()

    def wake_up(self, stage_ids: StageIds = None) -> list[SleepAck]:
        """Wakes those of these stages, or of all, that are asleep.

        Raises:
            WakeError: A stage could not wake, as for lack of memory, and is still asleep.
        """
        return self._runtime.sleep_control.wake_up(stage_ids).result()

    def status(self) -> dict[str, Any]:
        """Returns its health, and its stages' replicas, settings and retired kernels."""
        return self._runtime.status()

    def close(self) -> None:
        """Stops any request at its next step, ends the workers, and releases the models."""
        self._runtime.close()
        gc.collect()  # A patched module and its patch refer to each other.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take_over(self, pipeline: Pipeline) -> None:
        self._runtime = _pipelines[self] = pipeline
        # The finalizer is only for garbage collection. At exit, the pipeline closes itself.
        weakref.finalize(self, run_from_finalizer, pipeline.close).atexit = False

    @property
    def _stages(self) -> dict[int, Any]:
        """Lets tests reach the stages that run in this process, by id."""
        return self._runtime.local_stages()

    @property
    def _stage(self) -> Any:
        """Lets tests reach the first stage that runs in this process."""
        return next(iter(self._stages.values()), None)


class CommandOmni(Omni):
    """A CommandOmni is the `Omni` of a command, which knows its request before the model loads."""

    def __init__(
        self,
        model: str | SeveralModels | None,
        settings: dict[str, Any],
        expected: Request,
        deploy: Any = None,
        served: bool = False,
        before_loading: Callable[[Deployment], None] | None = None,
    ) -> None:
        """`before_loading` may refuse the deployment while no weights have been fetched."""
        self._take_over(_start_pipeline(model, deploy, settings, expected, served, before_loading))


def pipeline_of(omni: Omni) -> Pipeline:
    """Returns the pipeline behind an `Omni`, for the command line, the server and benchmarks.

    The pipeline is closed when the `Omni` is collected, so keep that too.
    """
    return _pipelines[omni]


def sources_of(omni: Omni) -> tuple[str | None, str | None]:
    """Returns the model and the deploy file that an `Omni` was given by name."""
    return _sources[omni]


def name_of_model(model: Any) -> str:
    """Returns a model's id or path as text, or a name for a loaded pipeline."""
    if (text := _text_of(model)) is not None:
        return text
    if is_pipeline(model):
        return name_of(model)
    remedy = f"For a {type(model).__name__}, use optimize()."
    if isinstance(model, list | tuple):
        remedy = "For several, create an Omni for each, or give the list to serve()."
    raise InputError(
        "Give a model: a Hugging Face id, a folder, a file or a loaded diffusers pipeline. "
        f"{remedy}"
    )


def _text_of(value: object) -> str | None:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


class ChunkStream(Generator[Chunk, None, None]):
    """A ChunkStream yields the output of one call. The requests start on the first read.

    Unlike a generator's, its finalizer waits for nothing. Garbage is collected at any moment, even
    under a lock that the request needs in order to end.
    """

    def __init__(self, omni: Omni, runs: list[PipelineRun]) -> None:
        self.group: RequestGroup | None = None
        self._omni = omni
        self._runs = runs
        self._is_closed = False

    def send(self, value: None) -> Chunk:
        if self._is_closed:
            raise StopIteration
        try:
            if self.group is None:
                self.group = pipeline_of(self._omni).create_group(self._runs)
                self.group.start()
            chunk = self.group.take()
            if chunk is None:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        return chunk

    def throw(self, error: Any, *details: Any) -> Chunk:
        self.close()
        raise error

    def close(self) -> None:
        self._is_closed = True
        if self.group is not None:
            self.group.stop(OmniError(CANCELLED))
            self.group.ended.wait()

    def __del__(self) -> None:
        if self.group is not None and not self.group.ended.is_set():
            run_from_finalizer(partial(self.group.stop, OmniError(CANCELLED)))


@kernel_reports.register
def _reports_of_stages(omni: Omni) -> list[KernelReport]:
    pipeline = pipeline_of(omni)
    pipeline.check_open()
    return list(stage_reports(pipeline.supervisors))


@routes.register
def _routes_of_stages(omni: Omni) -> Counter[Route]:
    total: Counter[Route] = Counter()
    for report in _reports_of_stages(omni):
        total.update(report.routes)
        total.update(report.process_routes)
    return total


@routing.pipeline_of.register
def _models_in_process(omni: Omni) -> object:
    """Returns what `optimize` changes when it is given an `Omni`."""
    pipeline = pipeline_of(omni)
    stages = pipeline.local_stages()
    for pool in pipeline.pools.values():
        pool.gate.check()
    if len(pipeline.pools) == 1:
        for stage in stages.values():
            if hasattr(stage, "pipeline"):
                return stage.pipeline
    components = {}
    for stage_id, stage in stages.items():
        for name, component in stage.components.items():
            components[f"stage {stage_id} {name}"] = component
    return SimpleNamespace(components=components)


def _start_pipeline(
    model: Any,
    deploy: Any,
    settings: dict[str, Any],
    expected_request: Request | None = None,
    served: bool = False,
    before_loading: Callable[[Deployment], None] | None = None,
) -> Pipeline:
    models: Sequence[Any] = () if model is None else (model,)
    if isinstance(model, SeveralModels):
        models = model
    names = [name_of_model(each) for each in models]
    loaded = {
        name: each for name, each in zip(names, models, strict=True) if _text_of(each) is None
    }

    def kinds_in(name: str, revision: str | None) -> Sequence[str]:
        return ("diffusion",) if name in loaded else kinds_of(name, revision)

    platform = requested_platform(settings.get("platform"))
    platform_error = None
    try:
        selector = open_platform(platform)
        backend = selector.backend
    except OmniError as error:
        if platform is None:
            raise
        # A driver needs none of the hardware of its Ray stages.
        platform_error = error
        backend = record_of(platform)
        selector = open_platform(REFERENCE_NAME)
    deployment = resolve_deployment(
        one_or_several(names),
        deploy,
        settings,
        backend,
        kinds_of=kinds_in,
        device_count=None if platform_error else _device_count(selector),
        command_line=expected_request is not None,
        count_of=lambda name: _device_count(open_platform(name)),
    )
    platforms_here = {stage.platform for stage in deployment.stages if not stage.on_ray}
    if platform_error is not None and platform in platforms_here:
        raise platform_error
    refuse_unrunnable(deployment)
    for name, pipeline in loaded.items():
        deployment = with_loaded_pipeline(deployment, name, pipeline)
    if before_loading is not None:
        before_loading(deployment)
    return Pipeline(deployment, backend, expected_request, served, selector)


def _device_count(selector: Selector) -> int:
    if selector.backend.device_type == "cpu":
        return len(visible_cores())
    return selector.platform.device_count()
