"""The diffusion stage: any diffusers pipeline, optimized, with a seed for each sample."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from omni_core.api import (
    Audio,
    Chunk,
    MemoryEstimate,
    Picture,
    Platform,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
    Video,
)
from omni_core.checkpoints.adapted import with_adapters
from omni_core.checkpoints.loaded import LoadedCheckpoint
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.deploy.resolved import MEMORY_SHARE, StageConfig
from omni_core.config.settings import Settings
from omni_core.config.tiling import Tiling
from omni_core.integrations import features
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.parking import ParkedTensors
from omni_core.integrations.routing import ROUTING, components
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.internals.pipeline_unsupported import check_runnable
from omni_core.kernels.selection import selector_of
from omni_core.mesh.world import join
from omni_core.options.checks import clean_options
from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.model import Options
from omni_core.planning.planner import Plan
from omni_core.stages.diffusion import prompts
from omni_core.stages.diffusion.arguments import (
    PipelineCall,
    options_model_of,
    pipeline_call,
)
from omni_core.stages.diffusion.batch_run import BatchRun
from omni_core.stages.diffusion.batcher import Batcher
from omni_core.stages.diffusion.batching import Batch, BatchMember
from omni_core.stages.diffusion.borrowing import borrowing, forget_cached_steps
from omni_core.stages.diffusion.calling import uses_global_generator
from omni_core.stages.diffusion.classify_error import client_error_for
from omni_core.stages.diffusion.clip_chunks import check_chunked_length, reads_in_chunks
from omni_core.stages.diffusion.infinities import expose_infinities
from omni_core.stages.diffusion.joining import SharedServing
from omni_core.stages.diffusion.lockstep import Lockstep
from omni_core.stages.diffusion.modalities import frame_step, input_kinds, output_kind
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.stages.diffusion.opening import open_checkpoint, take_over
from omni_core.stages.diffusion.planning import check_layers_to_quantize, make_planner
from omni_core.stages.diffusion.previews import Previews, check_previews
from omni_core.stages.diffusion.provenance import provenance_of
from omni_core.stages.diffusion.request_fields import request_fields
from omni_core.stages.diffusion.scheduler_choice import with_scheduler
from omni_core.stages.diffusion.sharing import Sharing
from omni_core.stages.diffusion.siblings import Siblings
from omni_core.stages.diffusion.signature import default_options, parameters_of
from omni_core.stages.diffusion.step_down import serve_stepping_down
from omni_core.stages.diffusion.traits import ignored_options
from omni_core.stages.diffusion.turns import run_in_turns
from omni_core.vae.tiled import tiling_of

_DEFAULT_CONCURRENCY = 16


class DiffusionStage(Stage):
    """A DiffusionStage runs any diffusers pipeline. A family may subclass it for another layout."""

    takes: tuple[type[Chunk], ...] = (Text, Picture, Video, Audio)
    options_model: type[Options] = DiffusionOptions
    options = None  # Any argument of its pipeline is an option too.
    is_diffusion = True
    batches_in_step = True
    survives_fork = True

    def __init__(
        self,
        setup: StageSetup,
        checkpoint: Checkpoint | LoadedCheckpoint | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Memory is planned for the expected request, or else for the pipeline's defaults.

        A subclass gives the `checkpoint` that it has opened, and the `settings` that apply to it.
        """
        config = StageConfig.from_spec(setup)
        selector = selector_of(setup)
        self._platform = selector.platform
        self._settings = settings or config.settings
        defaults = config.values.get("default_sampling_params") or {}
        self._default_options = clean_options(defaults)
        expected = setup.expected_request
        if defaults:
            expected = expected or Request(seed=0)
            expected = replace(expected, options={**defaults, **expected.options})
        ranks = join(config.parallel, config.rank_assignment, selector.backend.collective_backend)
        self._model_name = config.model or ""
        self._loan: ExitStack | None = None
        """If the pipeline is its user's, and so outlives the stage, this gives it back."""
        is_modified = isinstance(checkpoint, LoadedCheckpoint) and checkpoint.is_modified
        if checkpoint is None and self._settings.quantization:  # Before the weights download.
            check_layers_to_quantize(*self.inspect_checkpoint(config))
        share = config.values.get(MEMORY_SHARE)
        opened: Any = checkpoint or open_checkpoint(self._model_name, self._settings)
        self._model: Any = LoadedModel(
            opened, self._settings, selector.platform, expected, ranks, share
        )
        self._shared_model: Any = SharedServing(self._model)
        self.pipeline = self._model.pipeline
        self.components = self.pipeline.components
        self.takes = input_kinds(self.pipeline)
        self.options_model = options_model_of(self.pipeline)
        self.concurrency = config.values.get("max_num_seqs") or _DEFAULT_CONCURRENCY
        self._scheduler = getattr(self.pipeline, "scheduler", None)
        self._siblings: Any = Siblings(self.pipeline)
        self._previews = Previews(self._platform.device())
        self._sharing: Any = Sharing(self._model, is_modified, self.concurrency > 1)
        prompts.watch_tokenizers(self.pipeline)
        expose_infinities(self.pipeline)
        self._lockstep = None
        if config.rank_assignment:
            timeout = config.supervision.heartbeat_timeout
            self._lockstep = Lockstep(ranks, self._attempt, timeout, self._model.plan_anew)
        serve = self._lockstep.serve if self._lockstep else self._attempt
        self._batcher = Batcher(partial(self._serve_or_step_down, serve), setup.cores)
        if self._lockstep and ranks.control.rank > 0:
            threading.Thread(target=self._lockstep.follow, name="omni-rank", daemon=True).start()

    @classmethod
    def of_loaded(cls, setup: StageSetup, pipeline: Any) -> "DiffusionStage":
        """Returns a stage that runs a pipeline which its user has loaded."""
        check_runnable(type(pipeline).__name__)
        with ExitStack() as loan:
            loan.enter_context(borrowing(pipeline))
            settings = take_over(pipeline, StageConfig.from_spec(setup).settings, setup.platform)
            stage = cls(setup, LoadedCheckpoint(pipeline), settings)
            stage._loan = loan.pop_all()
        # A modular one runs through an adapter, but outlives that with its LoRAs fused.
        vars(pipeline)[ADAPTERS] = vars(stage.pipeline)[ADAPTERS]
        return stage

    @classmethod
    def inspect_checkpoint(cls, config: StageConfig) -> tuple[Checkpoint, Settings]:
        """Returns the model without its weights, and the settings that it would be loaded with."""
        checkpoint = open_checkpoint(config.model or "", config.settings, weights=False)
        return with_adapters(checkpoint, config.settings, weights=False), config.settings

    @classmethod
    def needs_prompt(cls, config: StageConfig) -> bool:
        """Returns whether the model reads a prompt, going by its configuration files alone."""
        checkpoint, _ = cls.inspect_checkpoint(config)
        pipeline_class = checkpoint.pipeline_class
        return pipeline_class is not None and "prompt" in parameters_of(pipeline_class)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        checkpoint, settings = cls.inspect_checkpoint(StageConfig.from_spec(spec))
        checkpoint.check_quantization()
        check_layers_to_quantize(checkpoint, settings)

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        checkpoint, settings = cls.inspect_checkpoint(config)
        available = settings.max_memory or math.inf
        planner = make_planner(
            checkpoint, checkpoint.skeletons, settings, platform, available, config.parallel
        )
        options = config.values.get("default_sampling_params") or {}
        return planner.memory_estimate(planner.shapes.work(options))

    @classmethod
    def expected_edges(
        cls, spec: StageSpec, may_read_model: bool
    ) -> tuple[tuple[type[Chunk], ...], type[Chunk] | None]:
        if not may_read_model:
            return cls.takes, None
        checkpoint, _ = cls.inspect_checkpoint(StageConfig.from_spec(spec))
        pipeline_class = checkpoint.pipeline_class
        if pipeline_class is None:
            return cls.takes, None
        return input_kinds(pipeline_class), output_kind(pipeline_class)

    def failure(self) -> str | None:
        return self._lockstep.cause_of_death if self._lockstep else None

    def explain(self) -> Sequence[str]:
        adapters = vars(self.pipeline).get(ADAPTERS)
        lines = features.describe(self.pipeline, components(self.pipeline), adapters)
        return [*self._model.division, *lines]

    @property
    def plan(self) -> Plan | None:
        """Returns the memory plan in force, if memory is planned."""
        plan: Plan | None = self._model.plan
        return plan

    @property
    def makes(self) -> type[Chunk]:
        return output_kind(self.pipeline)

    def effective(self) -> Mapping[str, Any]:
        modules = components(self.pipeline).values()
        tilers = (tiling_of(module) for module in modules)
        tiler = next((tiler for tiler in tilers if tiler is not None), None)
        cache = step_cache.installed(self.pipeline)
        attention = next((vars(module)[ROUTING].attention for module in modules), None)
        return {
            "dtype": str(self.pipeline.dtype).removeprefix("torch."),
            "attention_backend": attention,
            "offload": features.offload_in_force(components(self.pipeline)),
            "vae_tiling": getattr(tiler, "tiling", Tiling()).compact(),
            "cache_backend": cache.backend if cache else "none",
            "max_num_seqs": self.concurrency,
            "parallel_config": self._model.ranks.degrees,
            "default_sampling_params": default_options(self.pipeline) | self._default_options,
            "frame_step": frame_step(self.pipeline),
            # A subclass that names its options does not pass them to its pipeline's call.
            "request_fields": request_fields(self.pipeline) if self.options is None else None,
        }

    def check(self, request: Request) -> None:
        if request.upstream is not None:  # What it is given decides which options it has.
            return
        call = self._checked_call(request)
        if reads_in_chunks(call.pipeline):
            check_chunked_length(call.pipeline, call.arguments)
        else:
            prompts.check_before_running(call.pipeline, call.arguments)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        pipeline = self._siblings.for_request(request, self.makes)
        batch_size = self._sharing.batch_size(pipeline, request)
        batch_key = self._sharing.batch_key(pipeline, request)
        max_samples = 1 if batch_key is None else batch_size
        join_terms = self._sharing.join_terms(pipeline, request)
        del pipeline  # An error's traceback keeps this frame, and must not keep the model.
        has_stepped_down = False

        def run_turn(turn: Request, send: Callable[[Chunk], None]) -> None:
            nonlocal has_stepped_down
            member = BatchMember(
                turn, send, batch_key, max_samples, join_terms, has_stepped_down=has_stepped_down
            )
            self._batcher.run(member)
            has_stepped_down = member.has_stepped_down

        run_in_turns(request, batch_size, run_turn, emit)

    def sleep(self) -> Callable[[], None]:
        with self._batcher.busy:  # A cancelled request's pipeline may still be in its last step.
            return ParkedTensors(self, self._platform).restore

    def close(self) -> None:
        self._batcher.close()
        if self._loan is not None and self._model is not None:
            with self._loan:
                self._model.restore_loras()  # The last request's must not stay in its pipeline.
        self.pipeline = self._model = self._shared_model = self._sharing = self._siblings = None
        self.components = {}

    def _checked_call(self, request: Request) -> PipelineCall:
        """Checks a request as far as it can without disturbing one that is running."""
        if self._batcher.busy.acquire(blocking=False):
            try:
                call = self._prepare(request)
                self._model.check(call.sized(request))
                return call
            finally:
                self._batcher.busy.release()
        # The model is busy, so any check that touches it is left until this request runs. So is
        # the trial of a scheduler, which draws random numbers, if the running request may be
        # drawing from torch's global generator.
        if self._lockstep or any(map(uses_global_generator, self._siblings.all())):
            return pipeline_call(self._siblings.for_request(request, self.makes), request)
        return self._prepare(request)

    def _prepare(self, request: Request) -> PipelineCall:
        """Returns the call that serves a request, with any scheduler that it asks for."""
        call = pipeline_call(self._siblings.for_request(request, self.makes), request)
        check_previews(call.pipeline, self.makes, request)
        return with_scheduler(call, self._scheduler, request.options)

    def _serve_or_step_down(self, serve: Callable[[Batch], None], batch: Batch) -> None:
        serve_stepping_down(serve, batch, self._model)

    def _attempt(self, batch: Batch) -> None:
        """Serves a batch on this rank, after stepping down if it has run out of memory once."""
        if batch.steps_down:
            batch.send(self._model.step_down())
        self._serve(batch)

    def _serve(self, batch: Batch) -> None:
        """Runs a batch's requests as a single one, whose `n` is the total of their samples."""
        samples = [(member, i) for member in batch.members for i in range(member.request.n)]
        request = replace(batch.members[0].request, n=len(samples))
        call = self._prepare(request)
        for notice in (*call.notices, *ignored_options(call.pipeline, call.arguments)):
            batch.send(notice)
        with self._shared_model.serving(call.sized(request)) as samples_that_fit:
            for notice in self._model.notices:
                batch.send(notice)
            size = min(self._sharing.batch_size(call.pipeline, request), samples_that_fit)
            groups = [samples[start : start + size] for start in range(0, len(samples), size)]
            record = partial(provenance_of, model=self._model_name, settings=self._settings)
            run = BatchRun(request, batch, call, groups, record, self._previews)
            try:
                run.run()
            except Exception as error:
                by_caller = self._without_defaults(request)
                input_error = client_error_for(
                    error, by_caller, call.pipeline, call.arguments, run.has_stepped
                )
                if input_error:
                    raise input_error from error
                raise
            finally:
                if self._loan is not None and self._settings.cache is None:
                    forget_cached_steps(self.pipeline)

    def _without_defaults(self, request: Request) -> Request:
        """Returns the request with only the options that its caller chose."""
        options = {
            name: value
            for name, value in request.options.items()
            if not isinstance(value, str | int | float) or self._default_options.get(name) != value
        }
        return replace(request, options=options)
