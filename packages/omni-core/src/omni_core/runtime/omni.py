"""`Omni`: a running model or pipeline that answers requests."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from omni_core.api import Chunk, InputError, OmniError, Request
from omni_core.config.deploy.resolve import refuse_unrunnable, resolve_deployment
from omni_core.config.deploy.resolved import Deployment
from omni_core.config.settings import requested_platform
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.selection import Selector
from omni_core.options.checks import MAX_SAMPLES, MAX_SEED, clean_options, text, whole_number
from omni_core.plugin.choice import record_of
from omni_core.plugin.discovery import REFERENCE_NAME
from omni_core.runtime.executors.placement import visible_cores
from omni_core.runtime.input_files import deployment_files, input_files
from omni_core.runtime.pipeline import Pipeline
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.request_group import PipelineRun, RequestGroup
from omni_core.runtime.result import Result, collect

Prompts = str | Sequence[str] | None
Location = str | os.PathLike[str] | None

_CANCELLED = "The request was cancelled."


class Omni:
    """Starts a model (a Hugging Face id or a folder), a recipe, or a deploy file's stages.

    Settings are `platform`, `dtype`, `attention`, `graph_capture`, `offload`, `max_memory`,
    `vae_tiling`, `lora`, `cache`, `trust_remote_code`, `allow_pickle`, `stage_overrides`,
    `ray_address`, and any key of a stage in a deploy file. Requests from several threads are
    batched where they can be.
    """

    def __init__(self, model: Location = None, *, deploy: Any = None, **settings: Any) -> None:
        self._open(model, deploy, settings)

    @classmethod
    def _for_command(
        cls,
        model: str | None,
        settings: dict[str, Any],
        expected: Request,
        deploy: Any = None,
        served: bool = False,
        before_loading: Callable[[Deployment], None] | None = None,
    ) -> Self:
        """`before_loading` may refuse the deployment while no weights have been fetched."""
        omni = cls.__new__(cls)
        omni._open(model, deploy, settings, expected, served, before_loading)
        return omni

    def _open(
        self,
        model: Location,
        deploy: Any,
        settings: dict[str, Any],
        expected: Request | None = None,
        served: bool = False,
        before_loading: Callable[[Deployment], None] | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise InputError("Give a model: a Hugging Face id or a folder.")
        requested, absence = requested_platform(settings.get("platform")), None
        try:
            self._selector = open_platform(requested)
            backend = self._selector.backend
        except OmniError as error:
            if requested is None:
                raise
            # A driver needs none of the hardware of its Ray stages.
            backend, absence = record_of(requested), error
            self._selector = open_platform(REFERENCE_NAME)
        deployment = resolve_deployment(
            None if model is None else os.fspath(model),
            deploy,
            settings,
            backend,
            kinds_of=cache(kinds_of),
            device_count=None if absence else _count(self._selector),
            command_line=expected is not None,
            count_of=lambda name: _count(open_platform(name)),
        )
        if absence and any(s.platform == requested and not s.on_ray for s in deployment.stages):
            raise absence
        refuse_unrunnable(deployment)
        if before_loading is not None:
            before_loading(deployment)
        self._runtime = Pipeline(deployment, backend, expected, served)
        weakref.finalize(self, _later, self._runtime.close).atexit = False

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

        Sample i draws from `torch.Generator("cpu").manual_seed(seed + i)`. Each option, such as
        `max_tokens`, `voice` or `num_inference_steps`, goes to the stages that read it.
        """
        seed, jobs = self._prepare(prompt, input, n, seed, options)
        with closing(ChunkStream(self, jobs)) as stream:
            chunks = list(stream)
        assert stream.call is not None
        return collect(chunks, seed, stream.call.timings, self._input_files(input, options))

    def stream(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Chunk]:
        """Like `generate`, but yields chunks as they come. Closing it stops within a step."""
        return ChunkStream(self, self._prepare(prompt, input, n, seed, options)[1])

    def status(self) -> dict[str, Any]:
        """Whether it is healthy, and each stage's replicas and effective settings."""
        return self._runtime.status()

    def close(self) -> None:
        """Stops any request at its next step, ends the workers, and releases the models."""
        self._runtime.close()
        gc.collect()  # A patched module and its patch refer to each other.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _stages(self) -> dict[int, Any]:
        """Those in this process."""
        self._runtime.check_open()
        owners = self._runtime.supervisors
        found = {own.pool.config.stage_id: getattr(own.executor, "stage", None) for own in owners}
        return {stage_id: stage for stage_id, stage in found.items() if stage is not None}

    @property
    def _stage(self) -> Any:
        return next(iter(self._stages.values()), None)

    @property
    def _pipeline(self) -> Any:
        """What `explain` reads."""
        if len(self._runtime.pools) == 1 and hasattr(self._stage, "pipeline"):
            return self._stage.pipeline
        parts = {
            f"stage {stage_id} {name}": part
            for stage_id, stage in self._stages.items()
            for name, part in getattr(stage, "components", {}).items()
        }
        return SimpleNamespace(components=parts)

    def _input_files(self, input: Any, options: dict[str, Any]) -> frozenset[Path]:
        return input_files(input, options) | deployment_files(self._runtime.deployment)

    def _prepare(
        self,
        prompt: Prompts,
        input: Any,
        n: int,
        seed: int | None,
        options: dict[str, Any],
        through: Sequence[int] | None = None,
    ) -> tuple[int, list[PipelineRun]]:
        """All are checked before any runs."""
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        n = whole_number("n", n, 1, MAX_SAMPLES)
        seed = None if seed is None else whole_number("seed", seed, 0, MAX_SEED)
        request = partial(Request, input=input, n=n, seed=0, options=clean_options(options))
        texts = [None if own is None else text("prompt", own) for own in prompts]
        return self._runtime.prepare([request(prompt=own) for own in texts], seed, through)


class ChunkStream(Generator[Chunk, None, None]):
    """It starts on the first read. Unlike a generator's, its finalizer waits for nothing: garbage
    is collected at any moment, even under a lock that the request needs in order to end."""

    def __init__(self, omni: Omni, jobs: list[PipelineRun]) -> None:
        self.call: RequestGroup | None = None
        self._omni, self._jobs, self._is_over = omni, jobs, False

    def send(self, value: None) -> Chunk:
        try:
            if self.call is None and not self._is_over:
                self.call = self._omni._runtime.call(self._jobs)
                self.call.start()
            if self._is_over or self.call is None or (chunk := self.call.take()) is None:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        return chunk

    def throw(self, error: Any, *details: Any) -> Chunk:
        self.close()
        raise error

    def close(self) -> None:
        self._is_over = True
        if self.call is not None:
            self.call.stop(OmniError(_CANCELLED))
            self.call.ended.wait()

    def __del__(self) -> None:
        if self.call is not None and not self.call.ended.is_set():
            _later(partial(self.call.stop, OmniError(_CANCELLED)))


def _count(selector: Selector) -> int:
    on_cpu = selector.backend.device_type == "cpu"
    return len(visible_cores()) if on_cpu else selector.platform.device_count()


def _later(work: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The process is ending, which closes everything.
        if not sys.is_finalizing():
            threading.Thread(target=work, daemon=False).start()
