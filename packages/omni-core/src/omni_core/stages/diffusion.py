"""The diffusion stage: any diffusers pipeline, optimized, with a seed for each sample."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    Picture,
    Platform,
    Progress,
    Request,
    Stage,
    Video,
)
from omni_core.config.settings import Settings
from omni_core.planning.planner import Plan
from omni_core.planning.work import batch_for
from omni_core.plugin.errors import summarize
from omni_core.stages.arguments import (
    COUNT_ARGUMENTS,
    how_to_give,
    native_size,
    parameters_of,
    picture_inputs,
    pipeline_arguments,
)
from omni_core.stages.frames import FINAL, frame_by_frame
from omni_core.stages.model import LoadedModel
from omni_core.stages.outputs import DEFAULT_FPS, chunks_of, picture
from omni_core.stages.progress import StepBar


class DiffusionStage(Stage):
    def __init__(
        self, model: str, settings: Settings, platform: Platform, expected: Request | None = None
    ) -> None:
        """Memory is planned for the expected request, or else for the pipeline's defaults."""
        self._model: Any = LoadedModel(model, settings, platform, expected)
        self.pipeline = self._model.pipeline
        self._editor: Any = None

    @property
    def plan(self) -> Plan | None:
        """The one in force, if memory is planned."""
        plan: Plan | None = self._model.plan
        return plan

    @property
    def makes(self) -> type[Chunk]:
        parameters = parameters_of(self.pipeline)
        if "num_frames" in parameters:
            return Video
        return Audio if any(name.startswith("audio_") for name in parameters) else Picture

    def check(self, request: Request) -> None:
        self._prepare(request)
        self._model.check(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        prepared = self._prepare(request)
        with self._model.serving(request) as room:
            self._run(request, emit, room, *prepared)

    def _run(
        self,
        request: Request,
        emit: Callable[[Chunk], None],
        room: int,
        pipeline: Any,
        arguments: dict[str, Any],
        scheduler: Any,
    ) -> None:
        parameters = parameters_of(pipeline)
        count = next((name for name in COUNT_ARGUMENTS if name in parameters), None)
        size = min(self._batch_size(request), room) if count else 1
        firsts = range(0, request.n, size)
        if "output_type" in parameters:
            arguments["output_type"] = FINAL  # A PIL image would hide NaNs.
        fps = _frame_rate(request, parameters)
        stepped, latest = False, Progress(step=0, total=0)

        def report(batch: int, step: int, total: int) -> None:
            nonlocal stepped, latest
            stepped = stepped or step > 0
            emit(latest := Progress(step=batch * total + step, total=len(firsts) * total))

        own_scheduler = getattr(pipeline, "scheduler", None)
        try:
            if scheduler is not None:
                pipeline.scheduler = scheduler
            for batch, first in enumerate(firsts):
                seeds = range(request.seed + first, request.seed + min(first + size, request.n))
                if count:
                    arguments[count] = len(seeds)
                pipeline.progress_bar = partial(StepBar, partial(report, batch))
                convert = partial(picture, options=request.options)
                with frame_by_frame(pipeline, convert, lambda: emit(latest)):
                    output = _call(pipeline, arguments, seeds)
                samples = range(first, first + len(seeds))
                for chunk in chunks_of(output, pipeline, samples, request.options, fps):
                    emit(chunk)
        except (ValueError, TypeError, IndexError) as error:
            if stepped or isinstance(error, InputError):
                raise
            # Pipelines check their arguments before their first step.
            raise _refusal(pipeline, arguments, error) from error
        finally:
            vars(pipeline).pop("progress_bar", None)
            if scheduler is not None:
                pipeline.scheduler = own_scheduler

    def close(self) -> None:
        self.pipeline = self._editor = self._model = None

    def _prepare(self, request: Request) -> tuple[Any, dict[str, Any], Any]:
        pipeline = self.pipeline if request.input is None else self._picture_taker()
        arguments = pipeline_arguments(pipeline, request)
        own = getattr(getattr(pipeline, "scheduler", None), "config", {})
        most = own.get("num_train_timesteps", 1000) - own.get("steps_offset", 0)
        if "beta_start" in own and arguments.get("num_inference_steps", 0) > most:
            raise InputError(f"This model has only {most} timesteps. Ask for no more steps.")
        if (name := request.options.get("scheduler")) is None:
            return pipeline, arguments, None
        from omni_core.stages.schedulers import make_scheduler

        steps = arguments.get("num_inference_steps")
        return pipeline, arguments, make_scheduler(pipeline, str(name), steps)

    def _picture_taker(self) -> Any:
        """The pipeline itself, or its image-to-image sibling on the same weights."""
        if picture_inputs(self.pipeline):
            return self.pipeline
        if self._editor is None:
            from diffusers import AutoPipelineForImage2Image

            try:
                self._editor = AutoPipelineForImage2Image.from_pipe(self.pipeline)
            except ValueError:
                name = type(self.pipeline).__name__
                raise InputError(f"{name} takes no input picture. Leave it out.") from None
        return self._editor

    def _batch_size(self, request: Request) -> int:
        # Pipelines differ in how they pair one input picture with several generators.
        native = native_size(self.pipeline)
        if self.makes is not Picture or request.input is not None or native is None:
            return 1
        options: Any = request.options
        return batch_for(options.get("width", native[0]), options.get("height", native[1]))


def _call(pipeline: Any, arguments: dict[str, Any], seeds: range) -> Any:
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    generator = generators if len(seeds) > 1 else generators[0]
    with torch.no_grad(), ExitStack() as stack:
        if "generator" in parameters_of(pipeline):
            arguments = dict(arguments, generator=generator)
        else:  # The only way to seed it.
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seeds[0])
        scheduler = getattr(pipeline, "scheduler", None)
        if scheduler is not None and "generator" in inspect.signature(scheduler.step).parameters:
            # Some pipelines do not pass theirs on, and a scheduler's own noise would be unseeded.
            scheduler.step = partial(scheduler.step, generator=generator)
            stack.callback(delattr, scheduler, "step")
        return pipeline(**arguments)


def _refusal(pipeline: Any, arguments: dict[str, Any], error: Exception) -> InputError:
    pictures = {"image", "control_image", "mask_image"} & parameters_of(pipeline).keys()
    absent = ", ".join(map(how_to_give, sorted(pictures - arguments.keys())))
    hint = f" It may need {absent}." if absent else ""
    return InputError(f"{type(pipeline).__name__} refused the request ({summarize(error)}).{hint}")


def _frame_rate(request: Request, parameters: dict[str, Any]) -> float:
    names = ("fps", "frame_rate")
    rates = [request.options.get(name) for name in names]
    rates += [parameters[name].default for name in names if name in parameters]
    return next((rate for rate in rates if isinstance(rate, int | float)), DEFAULT_FPS)
