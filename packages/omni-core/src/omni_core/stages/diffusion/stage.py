"""The diffusion stage: any diffusers pipeline, optimized, with a seed for each sample."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    Picture,
    Progress,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
    Video,
)
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.config.tiling import Tiling
from omni_core.integrations import features
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.routing import ROUTING, components
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.kernels.selection import selector_of
from omni_core.kernels.thread_state import ThreadState
from omni_core.mesh.world import join
from omni_core.options.checks import clean_options
from omni_core.planning.planner import Plan
from omni_core.planning.work import batch_for
from omni_core.stages.diffusion import prompts
from omni_core.stages.diffusion.arguments import COUNT_ARGUMENTS, PipelineCall, pipeline_call
from omni_core.stages.diffusion.batching import Batch, Batcher, BatchMember
from omni_core.stages.diffusion.calling import call_pipeline, with_prompts
from omni_core.stages.diffusion.classify_error import refusal
from omni_core.stages.diffusion.clip_chunks import check_chunked_length, reads_in_chunks
from omni_core.stages.diffusion.frames import FINAL, frame_by_frame
from omni_core.stages.diffusion.infinities import expose_infinities
from omni_core.stages.diffusion.lockstep import Lockstep
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.stages.diffusion.outputs import DEFAULT_FPS, chunks_of, flag_notices, picture
from omni_core.stages.diffusion.siblings import Siblings
from omni_core.stages.diffusion.signature import default_options, native_size, parameters_of
from omni_core.stages.diffusion.traits import ignored_options, without_karras
from omni_core.stages.diffusion.turns import run_in_turns
from omni_core.vae.geometry import geometry_of
from omni_core.vae.notices import tiling_notices
from omni_core.vae.tiled import tiled_of
from omni_core.weights.offload.strategies import strategy_of

_REQUESTS = 16


class DiffusionStage(Stage):
    """Runs any diffusers pipeline. A family's stage may subclass it to load another layout."""

    takes: tuple[type[Chunk], ...] = (Text, Picture)
    is_diffusion = True
    batches_in_step = True
    survives_fork = True

    def __init__(
        self,
        setup: StageSetup,
        checkpoint: Checkpoint | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Memory is planned for the expected request, or else for the pipeline's defaults.

        A subclass gives the `checkpoint` that it has opened, and the `settings` that apply to it.
        """
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        expected = setup.expected_request
        self._stated = clean_options(config.values.get("default_sampling_params") or {})
        if stated := config.values.get("default_sampling_params"):
            expected = expected or Request(seed=0)
            expected = replace(expected, options={**stated, **expected.options})
        model, self._settings = checkpoint or config.model or "", settings or config.settings
        ranks = join(config.parallel, config.seat, selector.backend.collective_backend)
        self._model: Any = LoadedModel(model, self._settings, selector.platform, expected, ranks)
        self.pipeline = self._model.pipeline
        self.components = self.pipeline.components
        self.concurrency = config.values.get("max_num_seqs") or _REQUESTS
        self._scheduler = getattr(self.pipeline, "scheduler", None)
        self._siblings: Any = Siblings(self.pipeline)
        prompts.watch_tokenizers(self.pipeline)
        expose_infinities(self.pipeline)
        patience, recover = config.supervision.heartbeat_timeout, self._model.plan_anew
        self._lockstep = config.seat and Lockstep(ranks, self._serve, patience, recover)
        self._batcher = Batcher(self._lockstep.serve if self._lockstep else self._serve, cores)
        if self._lockstep and ranks.control.rank:
            threading.Thread(target=self._lockstep.follow, name="omni-rank", daemon=True).start()

    @classmethod
    def inspect_checkpoint(cls, config: StageConfig) -> tuple[Checkpoint, Settings]:
        """Returns the model without its weights, and the settings that it would be loaded with."""
        return Checkpoint(config.model or "", config.settings, weights=False), config.settings

    @classmethod
    def needs_prompt(cls, config: StageConfig) -> bool:
        """Returns whether the model reads a prompt, going by its configuration files alone."""
        checkpoint, _ = cls.inspect_checkpoint(config)
        pipeline_class = checkpoint.pipeline_class
        return pipeline_class is not None and "prompt" in parameters_of(pipeline_class)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        checkpoint, _ = cls.inspect_checkpoint(StageConfig.from_spec(spec))
        checkpoint.check_quantization()

    @classmethod
    def expected_edges(
        cls, spec: StageSpec, may_read_model: bool
    ) -> tuple[tuple[type[Chunk], ...], type[Chunk] | None]:
        if not may_read_model:
            return cls.takes, None
        checkpoint, _ = cls.inspect_checkpoint(StageConfig.from_spec(spec))
        pipeline_class = checkpoint.pipeline_class
        return cls.takes, output_kind(pipeline_class) if pipeline_class else None

    def failure(self) -> str | None:
        return self._lockstep.death if self._lockstep else None

    def explain(self) -> Sequence[str]:
        adapters = vars(self.pipeline).get(ADAPTERS)
        return features.describe(self.pipeline, components(self.pipeline), adapters)

    @property
    def plan(self) -> Plan | None:
        """The one in force, if memory is planned."""
        plan: Plan | None = self._model.plan
        return plan

    @property
    def makes(self) -> type[Chunk]:
        return output_kind(self.pipeline)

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
                call = self._prepare(request)
                self._model.check(call.sized(request))
            finally:
                self._batcher.busy.release()
        elif (pipeline := self._siblings.for_request(request, self.makes, False)) is not None:
            # The rest touches the model, so waits for the request's turn. So does the trial of a
            # scheduler, if the running request draws from torch's own generator, as ranks may.
            is_seeded = "generator" in parameters_of(pipeline) and not self._lockstep
            call = self._prepare(request) if is_seeded else pipeline_call(pipeline, request)
        else:
            return
        if reads_in_chunks(call.pipeline):
            check_chunked_length(call.pipeline, call.arguments)
        else:
            prompts.check_before_running(call.pipeline, call.arguments)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        parameters, options = parameters_of(self.pipeline), dict(request.options)
        plain = all(isinstance(value, str | int | float) for value in options.values())
        plain &= request.input is None
        shares = plain and self._can_batch(parameters) and self.concurrency > 1
        likeness = (options, request.prompt is None, ThreadState.here()) if shares else None
        size = self._batch_size(request) if self._can_batch(parameters) else 1

        def run_turn(part: Request, send: Callable[[Chunk], None]) -> None:
            self._batcher.run(BatchMember(part, send, likeness, size if shares else 1))

        run_in_turns(request, size, run_turn, emit)

    def _can_batch(self, parameters: Mapping[str, Any]) -> bool:
        """Whether samples may share a call, which must not change any of them."""
        # A step cache decides for a whole batch, and without generators a batch has one seed.
        seeded = "generator" in parameters and parameters.keys() & COUNT_ARGUMENTS
        return bool(seeded) and not self._settings.cache

    def _serve(self, batch: Batch) -> None:
        samples = [(member, i) for member in batch.members for i in range(member.request.n)]
        request = replace(batch.members[0].request, n=len(samples))
        call = self._prepare(request)
        for notice in ignored_options(call.pipeline, call.arguments):
            batch.send(notice)
        with self._model.serving(call.sized(request)) as room:
            self._run(request, batch, samples, room, call)

    def _run(
        self,
        request: Request,
        batch: Batch,
        samples: list[tuple[BatchMember, int]],
        room: int,
        call: PipelineCall,
    ) -> None:
        pipeline, arguments = call.pipeline, call.arguments
        parameters = parameters_of(pipeline)
        count = next((name for name in COUNT_ARGUMENTS if name in parameters), None)
        size = min(self._batch_size(request), room) if self._can_batch(parameters) else 1
        firsts = range(0, request.n, size)
        if "output_type" in parameters:
            arguments["output_type"] = FINAL  # A PIL image would hide NaNs.
        fps = _frame_rate(request, parameters)
        convert = partial(picture, options=request.options, canvas=call.canvas)
        stepped, latest = False, Progress(step=0, total=0)

        def report(turn: int, step: int, total: int) -> None:
            nonlocal stepped, latest
            stepped = stepped or step > 0
            batch.send(latest := Progress(step=turn * total + step, total=len(firsts) * total))

        default_scheduler = getattr(pipeline, "scheduler", None)
        try:
            if call.scheduler is not None:
                pipeline.scheduler = call.scheduler
            for turn, first in enumerate(firsts):
                group = samples[first : first + size]
                seeds = [member.request.seed + sample for member, sample in group]
                texts = [m.request.prompt if "prompt" in parameters else None for m, _ in group]
                with (
                    tiling_notices() as notices,
                    frame_by_frame(pipeline, convert, lambda: batch.send(latest)),
                ):
                    given = with_prompts(arguments, texts, count)
                    output = call_pipeline(pipeline, given, seeds, partial(report, turn))
                chunks: Any = chunks_of(
                    output, pipeline, range(len(group)), request.options, fps, call.canvas
                )
                # Notices go first, so that whoever handles a sample at once already has them.
                for notice in notices:
                    batch.send(notice)
                for index, notice in flag_notices(output, seeds).items():
                    batch.send(notice, group[index][0])
                for chunk in chunks:
                    member, sample = group[chunk.sample]
                    batch.send(replace(chunk, sample=sample), member)
        except Exception as error:
            chosen = {n: v for n, v in request.options.items() if not self._is_stated(n, v)}
            senders_part = replace(request, options=chosen)
            if refused := refusal(error, senders_part, pipeline, arguments, stepped):
                raise refused from error
            raise
        finally:
            vars(pipeline).pop("progress_bar", None)
            if call.scheduler is not None:
                pipeline.scheduler = default_scheduler

    def close(self) -> None:
        self._batcher.close()
        self.pipeline = self._model = self._siblings = None

    def _is_stated(self, name: str, value: object) -> bool:
        return isinstance(value, str | int | float) and self._stated.get(name) == value

    def _prepare(self, request: Request) -> PipelineCall:
        call = pipeline_call(self._siblings.for_request(request, self.makes), request)
        pipeline, arguments, options = (
            call.pipeline,
            call.arguments,
            dict[str, Any](request.options),
        )
        own, steps = getattr(self._scheduler, "config", {}), arguments.get("num_inference_steps")
        most = own.get("num_train_timesteps", 1000) - own.get("steps_offset", 0)
        if "beta_start" in own and (steps or 0) > most:
            raise InputError(f"This model has only {most} timesteps. Ask for no more steps.")
        if not options.keys() & {"scheduler", "flow_shift"}:
            return call
        from omni_core.stages.diffusion.schedulers import make_scheduler, shifted

        scheduler = self._scheduler
        if "scheduler" in options:
            scheduler = make_scheduler(pipeline, scheduler, str(options["scheduler"]), steps)
        if "flow_shift" in options:
            scheduler = shifted(without_karras(scheduler), options["flow_shift"])
        return replace(call, scheduler=scheduler)

    def _batch_size(self, request: Request) -> int:
        # Pipelines differ in how they pair one input picture with several generators.
        native = native_size(self.pipeline)
        if self.makes is not Picture or request.input is not None or native is None:
            return 1
        options: Any = request.options
        return batch_for(options.get("width", native[0]), options.get("height", native[1]))


def output_kind(pipeline: Any) -> type[Chunk]:
    """What a pipeline, or a pipeline class, makes."""
    parameters = parameters_of(pipeline)
    if "num_frames" in parameters:
        return Video
    return Audio if any(name.startswith("audio_") for name in parameters) else Picture


def _frame_rate(request: Request, parameters: dict[str, Any]) -> float:
    names = ("fps", "frame_rate")
    rates = [request.options.get(name) for name in names]
    rates += [parameters[name].default for name in names if name in parameters]
    return next((rate for rate in rates if isinstance(rate, int | float)), DEFAULT_FPS)
