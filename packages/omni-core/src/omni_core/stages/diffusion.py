"""The diffusion stage: any diffusers pipeline, optimized, with a seed for each sample."""

import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    Picture,
    Progress,
    Request,
    Stage,
    Text,
    Video,
)
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.options import clean_options
from omni_core.config.tiling import Tiling
from omni_core.integrations import step_cache
from omni_core.integrations.routing import ROUTING, components
from omni_core.kernels.selection import Selector
from omni_core.offload.strategies import strategy_of
from omni_core.planning.planner import Plan
from omni_core.planning.work import batch_for
from omni_core.ranks.world import join
from omni_core.stages.arguments import (
    COUNT_ARGUMENTS,
    default_options,
    native_size,
    parameters_of,
    picture_inputs,
    pipeline_arguments,
)
from omni_core.stages.batching import Batch, Batcher, Member
from omni_core.stages.blame import refusal
from omni_core.stages.cores import Cores, ThreadState
from omni_core.stages.frames import FINAL, frame_by_frame
from omni_core.stages.lockstep import Lockstep
from omni_core.stages.model import LoadedModel
from omni_core.stages.outputs import DEFAULT_FPS, chunks_of, picture
from omni_core.stages.progress import StepBar
from omni_core.stages.quirks import (
    first_frame_class,
    from_first_frame,
    warn_of_ignored,
    without_karras,
)
from omni_core.vae.geometry import geometry_of
from omni_core.vae.tiled import tiled_of

_REQUESTS = 16


class DiffusionStage(Stage):
    takes = (Text, Picture)

    def __init__(
        self,
        config: StageConfig,
        selector: Selector,
        cores: Cores,
        expected: Request | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Memory is planned for the expected request, or else for the pipeline's defaults."""
        self._stated = clean_options(config.values.get("default_sampling_params") or {})
        if stated := config.values.get("default_sampling_params"):
            expected = expected or Request(seed=0)
            expected = replace(expected, options={**stated, **expected.options})
        model, self._settings = checkpoint or config.model or "", config.settings
        ranks = join(config.parallel, config.seat, selector.backend.collective_backend)
        self._model: Any = LoadedModel(model, config.settings, selector.platform, expected, ranks)
        self.pipeline = self._model.pipeline
        self.components = self.pipeline.components
        self.concurrency = config.values.get("max_num_seqs") or _REQUESTS
        self._scheduler = getattr(self.pipeline, "scheduler", None)
        self._siblings: dict[bool, Any] = {}
        patience, recover = config.supervision.heartbeat_timeout, self._model.plan_anew
        self._lockstep = config.seat and Lockstep(ranks, self._serve, patience, recover)
        self._batcher = Batcher(self._lockstep.serve if self._lockstep else self._serve, cores)
        if self._lockstep and ranks.control.rank:
            threading.Thread(target=self._lockstep.follow, name="omni-rank", daemon=True).start()

    @property
    def death(self) -> str | None:
        return self._lockstep.death if self._lockstep else None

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

    def effective(self) -> Mapping[str, Any]:
        parts = components(self.pipeline).values()
        strategy, tiled = (next(filter(None, map(f, parts)), None) for f in (strategy_of, tiled_of))
        cache = step_cache.installed(self.pipeline)
        return {
            "dtype": str(self.pipeline.dtype).removeprefix("torch."),
            "attention_backend": next((vars(part)[ROUTING].attention for part in parts), None),
            "offload": getattr(getattr(strategy, "offload", None), "mode", "none"),
            "vae_tiling": getattr(tiled, "tiling", Tiling()).compact(),
            "cache_backend": cache.backend if cache else "none",
            "max_num_seqs": self.concurrency,
            "parallel_config": self._model.ranks.degrees,
            "default_sampling_params": default_options(self.pipeline) | self._stated,
            "frame_step": geometry_of(self.pipeline).temporal,
        }

    def check(self, request: Request) -> None:
        if request.upstream is not None:  # What it is given decides which options it has.
            return
        if self._batcher.busy.acquire(blocking=False):
            try:
                self._prepare(request)
                self._model.check(request)
            finally:
                self._batcher.busy.release()
        elif (pipeline := self._taker(request, may_build=False)) is not None:
            # The rest touches the model, so waits for the request's turn. So does the trial of a
            # scheduler, if the running request draws from torch's own generator, as ranks may.
            is_seeded = "generator" in parameters_of(pipeline) and not self._lockstep
            self._prepare(request) if is_seeded else pipeline_arguments(pipeline, request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        parameters, options = parameters_of(self.pipeline), dict(request.options)
        plain = all(isinstance(value, str | int | float) for value in options.values())
        plain &= request.input is None
        seeded = "generator" in parameters and parameters.keys() & COUNT_ARGUMENTS
        # A step cache decides for a whole batch, so one request would change another's result.
        shares = plain and seeded and self.concurrency > 1 and not self._settings.cache
        likeness = (options, request.prompt is None, ThreadState.here()) if shares else None
        self._batcher.run(
            Member(request, emit, likeness, self._batch_size(request) if shares else 1)
        )

    def _serve(self, batch: Batch) -> None:
        samples = [(member, i) for member in batch.members for i in range(member.request.n)]
        request = replace(batch.members[0].request, n=len(samples))
        prepared = self._prepare(request)
        warn_of_ignored(*prepared[:2])
        with self._model.serving(request) as room:
            self._run(request, batch, samples, room, *prepared)

    def _run(
        self,
        request: Request,
        batch: Batch,
        samples: list[tuple[Member, int]],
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

        def report(turn: int, step: int, total: int) -> None:
            nonlocal stepped, latest
            stepped = stepped or step > 0
            batch.send(latest := Progress(step=turn * total + step, total=len(firsts) * total))

        own_scheduler = getattr(pipeline, "scheduler", None)
        try:
            if scheduler is not None:
                pipeline.scheduler = scheduler
            for turn, first in enumerate(firsts):
                own = samples[first : first + size]
                seeds = [member.request.seed + sample for member, sample in own]
                prompts = [m.request.prompt if "prompt" in parameters else None for m, _ in own]
                pipeline.progress_bar = partial(StepBar, partial(report, turn))
                convert = partial(picture, options=request.options)
                with frame_by_frame(pipeline, convert, lambda: batch.send(latest)):
                    output = _call(pipeline, _for_prompts(arguments, prompts, count), seeds)
                chunks: Any = chunks_of(output, pipeline, range(len(own)), request.options, fps)
                for chunk in chunks:
                    member, sample = own[chunk.sample]
                    batch.send(replace(chunk, sample=sample), member)
        except Exception as error:
            chosen = {n: v for n, v in request.options.items() if not self._is_stated(n, v)}
            own_part = replace(request, options=chosen)
            if refused := refusal(error, own_part, pipeline, arguments, stepped):
                raise refused from error
            raise
        finally:
            vars(pipeline).pop("progress_bar", None)
            if scheduler is not None:
                pipeline.scheduler = own_scheduler

    def close(self) -> None:
        self._batcher.close()
        self.pipeline = self.components = self._model = None
        self._siblings.clear()

    def _is_stated(self, name: str, value: object) -> bool:
        return isinstance(value, str | int | float) and self._stated.get(name) == value

    def _prepare(self, request: Request) -> tuple[Any, dict[str, Any], Any]:
        """The scheduler is None unless the request needs one of its own."""
        pipeline, options = self._taker(request), dict[str, Any](request.options)
        arguments = pipeline_arguments(pipeline, request)
        own, steps = getattr(self._scheduler, "config", {}), arguments.get("num_inference_steps")
        most = own.get("num_train_timesteps", 1000) - own.get("steps_offset", 0)
        if "beta_start" in own and (steps or 0) > most:
            raise InputError(f"This model has only {most} timesteps. Ask for no more steps.")
        if not options.keys() & {"scheduler", "flow_shift"}:
            return pipeline, arguments, None
        from omni_core.stages.schedulers import make_scheduler, shifted

        scheduler = self._scheduler
        if "scheduler" in options:
            scheduler = make_scheduler(pipeline, scheduler, str(options["scheduler"]), steps)
        if "flow_shift" in options:
            scheduler = shifted(without_karras(scheduler), options["flow_shift"])
        return pipeline, arguments, scheduler

    def _taker(self, request: Request, may_build: bool = True) -> Any:
        """The pipeline itself, or a sibling on the same weights that takes this picture or mask."""
        pipeline, is_masked = self.pipeline, "mask_image" in request.options
        fits = "mask_image" in parameters_of(pipeline) if is_masked else picture_inputs(pipeline)
        if request.input is None or fits:
            return pipeline
        what = "mask" if is_masked else "input picture"
        lacking = InputError(f"{type(pipeline).__name__} takes no {what}. Leave it out.")
        if self.makes is Audio:
            raise lacking
        if self.makes is Video and (is_masked or not first_frame_class(pipeline)):
            raise lacking
        if may_build and is_masked not in self._siblings:
            if (sibling := _sibling(pipeline, self.makes, is_masked)) is None:
                raise lacking
            self._siblings[is_masked] = sibling
        return self._siblings.get(is_masked)

    def _batch_size(self, request: Request) -> int:
        # Pipelines differ in how they pair one input picture with several generators.
        native = native_size(self.pipeline)
        if self.makes is not Picture or request.input is not None or native is None:
            return 1
        options: Any = request.options
        return batch_for(options.get("width", native[0]), options.get("height", native[1]))


def _sibling(pipeline: Any, makes: type[Chunk], is_masked: bool) -> Any:
    from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting

    kind = AutoPipelineForInpainting if is_masked else AutoPipelineForImage2Image
    try:
        return from_first_frame(pipeline) if makes is Video else kind.from_pipe(pipeline)
    except (ValueError, TypeError):
        return None


def _for_prompts(
    arguments: dict[str, Any], prompts: list[str | None], count: str | None
) -> dict[str, Any]:
    """With a prompt for each sample, a pipeline wants its other prompts as lists too."""
    if len(set(prompts)) == 1:
        own = {} if prompts[0] is None else {"prompt": prompts[0]}
        return arguments | own | ({count: len(prompts)} if count else {})
    texts = (name for name in arguments if "prompt" in name and isinstance(arguments[name], str))
    lists = {name: [arguments[name]] * len(prompts) for name in texts}
    return arguments | lists | {"prompt": prompts, str(count): 1}


def _call(pipeline: Any, arguments: dict[str, Any], seeds: list[int]) -> Any:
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


def _frame_rate(request: Request, parameters: dict[str, Any]) -> float:
    names = ("fps", "frame_rate")
    rates = [request.options.get(name) for name in names]
    rates += [parameters[name].default for name in names if name in parameters]
    return next((rate for rate in rates if isinstance(rate, int | float)), DEFAULT_FPS)
