"""Loads a pipeline, and sets its adapters and its use of memory for each request."""

import gc
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError, Notice, Platform, Request
from omni_core.checkpoints.adapted import with_adapters
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.lora import Lora, parse_loras
from omni_core.config.settings import Settings
from omni_core.config.values import format_bytes
from omni_core.distributed import cfg_parallel, hsdp, parallel
from omni_core.distributed.tensor_parallel import TensorParallelism
from omni_core.integrations import features
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.routing import components, route
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.mesh.world import Mesh
from omni_core.planning.planner import Plan
from omni_core.stages.diffusion.classify_error import free_tensors_of
from omni_core.stages.diffusion.clip_skip import supporting_clip_skip
from omni_core.stages.diffusion.expected_input import expected_dimensions
from omni_core.stages.diffusion.ip_adapter import RequestScales
from omni_core.stages.diffusion.planning import (
    available_memory,
    describe_division,
    layers_to_quantize,
    make_planner,
)
from omni_core.stages.diffusion.rank_loras import refuse_other_loras
from omni_core.weights.lora.library import stack_identity
from omni_core.weights.memory.free import release_unused, room_for
from omni_core.weights.offload.choice import check_name
from omni_core.weights.offload.resident import settle
from omni_core.weights.offload.strategies import start_request
from omni_core.weights.quantized.conversion import quantize_layers

log = logging.getLogger("omni_core")

_CHECKED_SETTINGS = {"offload", "vae_tiling", "lora", "cache", "quantization"}
"""The settings that a model may be unable to honour."""
_GLOBAL_SEED_FLIP = 2**31  # So that torch's own generator does not repeat the request's noise.


class LoadedModel:
    """A LoadedModel is a pipeline with omni's optimizations, adjusted for each request."""

    def __init__(
        self,
        model: str | Checkpoint,
        settings: Settings,
        platform: Platform,
        expected: Request | None,
        ranks: Mesh,
        share: int | None = None,
    ) -> None:
        """Loads the model, with its memory planned for the `expected` request or for any.

        `share` is its part of a device that other stages use too.
        """
        check_name(settings, platform)
        self._settings = settings
        self._platform = platform
        self.ranks = ranks
        self.plan: Plan | None = None
        """The plan in force, if memory is planned."""
        self._is_planned = "offload" in settings.sources
        self._has_served = False  # Until then, the plan is only for an expected request.
        self._attempted: Plan | None = None  # The latest plan, even if placing its weights failed.
        self._shares_device = share is not None

        checkpoint = Checkpoint(model, settings) if isinstance(model, str) else model
        checkpoint = with_adapters(checkpoint, settings, weights=True)
        self._checkpoint_notices: Sequence[Notice] = getattr(checkpoint, "notices", ())
        if ranks.control.size > 1:
            _refuse_other_weights(checkpoint, ranks)
        # Every rank must make the same plan.
        available = min(
            ranks.control.all_gather_values(available_memory(settings, platform, ranks.parallel))
        )
        least_share = min(ranks.control.all_gather_values(math.inf if share is None else share))
        self._tiles_within_share = math.isfinite(least_share) and settings.vae_tiling.tiles

        def check_and_plan(models: Mapping[str, nn.Module]) -> None:
            self._planner = make_planner(
                checkpoint, models, settings, platform, available, ranks.parallel
            )
            self._planner.keep_within(least_share)
            self.plan = self._plan_for(expected)

        needs_check = bool(
            settings.sources.keys() & _CHECKED_SETTINGS or ranks.degrees or self._tiles_within_share
        )
        # Settings are checked before the weights load, if every component has a skeleton.
        checks_early = (
            needs_check
            and bool(checkpoint.models)
            and checkpoint.skeletons.keys() == checkpoint.models.keys()
        )
        if checks_early:
            check_and_plan(checkpoint.skeletons)
        quantizes = settings.quantization_on_load is not None
        divides_weights = max(ranks.pipeline.size, ranks.tensor.size, ranks.shards.size) > 1
        defer_casts = self._is_planned or divides_weights or quantizes
        self.pipeline = checkpoint.load(defer_casts=defer_casts)
        self._components = components(self.pipeline)
        if needs_check and not checks_early:
            check_and_plan(self._components)
        self._optimize(expected)

    def _optimize(self, expected: Request | None) -> None:
        pipeline = self.pipeline
        settings = self._settings
        ranks = self.ranks
        self._ip_scales = RequestScales(pipeline, settings.ip_adapter)
        # What will be offloaded, or left to other ranks, may not fit in memory even when quantized.
        offload = settings.offload if self.plan is None else self.plan.offload
        to_file = offload.mode != "none" or ranks.pipeline.size > 1 or ranks.shards.size > 1
        self.division = describe_division(self._components, ranks.parallel)
        """What `explain` says of how the ranks divide the weights."""
        chosen = layers_to_quantize(settings, self._components)
        tensor = TensorParallelism(self._components, ranks.tensor.size, ranks.tensor.rank)
        tensor.cut(to_file=to_file or bool(chosen))
        quantize_layers(chosen, self._platform, to_file)
        route(pipeline, settings)
        tensor.connect(ranks.tensor)
        self._sharded: Mapping[str, nn.Module] = {}
        if ranks.shards.size > 1:
            self._sharded = hsdp.denoisers_of(self._components)
            hsdp.install(self._sharded, ranks.shards, self._platform, settings.cache is not None)
        parallel.install(pipeline, self._components, ranks)
        self._adapters = features.FusedLoras(
            self._components, type(pipeline), settings.allow_pickle, ranks
        )
        vars(pipeline)[ADAPTERS] = self._adapters
        self._adapters.switch(settings.lora, apply=False)
        settle(self._sharded, self._platform.device())  # This fuses LoRAs outside their blocks.
        self._place_at_first(expected)
        features.install_tiling(self._components, settings, self._platform, self.plan)
        step_cache.install(pipeline, self._components, settings.cache)

    def _place_at_first(self, expected: Request | None) -> None:
        """Places the weights, and steps down once if they do not fit after all."""
        try:
            self._place(self.plan)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if self.ranks.control.size > 1 or not self.can_step_down:  # The others would not know.
                raise
            free_tensors_of(error)
        else:
            return
        self._lower_target()
        self.plan = self._plan_for(expected)
        log.warning("%s", self._step_down_message())
        self._place(self.plan)

    def check(self, request: Request) -> None:
        """Refuses a request whose adapters do not fit the model, or that no plan has room for."""
        self._adapters.edits(self._loras(request))
        self._ip_scales.of(request.options)
        self._plan_for(request)

    def samples_that_fit(self, request: Request) -> int:
        """Returns how many of a request's samples there is room for at once. It changes nothing."""
        plan = self._plan_for(request)
        return plan.work.batch if plan else request.n

    def state_for(self, request: Request) -> object:
        """Returns a value that is equal for requests that need the same adapters in the model."""
        return stack_identity(self._loras(request)), self._ip_scales.of(request.options)

    def restore_loras(self) -> None:
        """Goes back to the settings' LoRAs and IP-Adapter scales, from the last request's."""
        self._ip_scales.restore()
        self._adapters.switch(self._settings.lora)

    @contextmanager
    def serving(self, request: Request) -> Iterator[int]:
        """Applies a request's memory plan and adapters, and yields how many samples fit at once."""
        refuse_other_loras(self.ranks.control, self._loras(request))
        self._ip_scales.apply(request.options)
        start_request(self._components)
        plan = self._plan_for(request)
        if plan is not None:
            self._adopt(plan)
        elif self._tiles_within_share:
            self._fit_tiles_to_share(request)
        try:
            with self._adapters.trying(self._loras(request)), supporting_clip_skip(self.pipeline):
                if self.ranks.control.size > 1:
                    # Some draws take no generator, and the ranks must agree on those too.
                    torch.manual_seed(request.seed ^ _GLOBAL_SEED_FLIP)
                yield plan.work.batch if plan else request.n
        finally:
            step_cache.reset(self.pipeline)
            cfg_parallel.reset(self.pipeline)

    @property
    def notices(self) -> list[Notice]:
        """What the results of the request that is being served should say of the model."""
        return [*self._checkpoint_notices, *self._adapters.notices]

    def plan_anew(self) -> None:
        """Makes the next request's plan independent of the one in force.

        A failure may leave ranks with different plans, and so with different batches.
        """
        self._has_served = False

    @property
    def is_automatic(self) -> bool:
        """Whether the offload is omni's to choose."""
        return self._is_planned and self._settings.offload.mode == "auto"

    @property
    def can_step_down(self) -> bool:
        """Whether there is a thriftier plan than the latest, which omni may choose."""
        plan = self._attempted
        return self.is_automatic and plan is not None and self._planner.has_thriftier(plan)

    def step_down(self) -> Notice:
        """Makes all later plans thriftier than the one that has run out of memory.

        Every rank calls it. The weights move when the next request is served.
        """
        self._lower_target()
        self.plan_anew()
        message = self._step_down_message()
        if self.ranks.control.rank == 0:
            log.warning("%s", message)
        return Notice(code="stepped_down", message=message)

    def _lower_target(self) -> None:
        gc.collect()  # The failed call's tensors may be in cycles.
        # Either the estimate was too low, or something else has taken memory since.
        room = room_for(self._components.values(), self._platform)
        if self._attempted is not None:
            room = min(room, self._attempted.peak_bytes)
        self._planner.step_down(min(self.ranks.control.all_gather_values(room)))

    def _step_down_message(self) -> str:
        return (
            "The device ran out of memory, so omni stepped down to a thriftier plan, and now aims "
            f"to use at most {format_bytes(int(self._planner.target))}. To start so, give a lower "
            "--max-memory."
        )

    def _loras(self, request: Request) -> Sequence[Lora]:
        requested = request.options.get("lora")
        return self._settings.lora if requested is None else parse_loras(requested)

    def _plan_for(self, request: Request | None) -> Plan | None:
        if not self._is_planned:
            return None
        if request is None:
            return self._planner.for_any_request()
        current = self.plan if self._has_served else None
        return self._planner.for_request(self._sized_options(request), request.n, current)

    def _sized_options(self, request: Request) -> dict[str, Any]:
        """Returns a request's options, with its input's size if the result will have that."""
        return expected_dimensions(self._planner.shapes, request.input) | dict(request.options)

    def _fit_tiles_to_share(self, request: Request) -> None:
        """Gives the VAE what the share leaves, for a stage that plans nothing else."""
        work = replace(self._planner.shapes.work(self._sized_options(request)), batch=request.n)
        estimate = self._planner.estimate(self._settings.offload, work)
        features.install_tiling(self._components, self._settings, self._platform, estimate)

    def _adopt(self, plan: Plan) -> None:
        self._attempted = plan
        if self.plan is None or plan.offload != self.plan.offload:
            self.plan = None  # If moving the weights is interrupted, no plan describes them.
            self._place(plan)
        self.plan = plan
        self._has_served = True
        features.install_tiling(self._components, self._settings, self._platform, plan)

    def _place(self, plan: Plan | None) -> None:
        """Puts the weights where the plan wants them, or without one where the settings do."""
        self._attempted = plan
        offload = self._settings.offload if plan is None else plan.offload
        has_cache = self._settings.cache is not None
        features.place_weights(
            self.pipeline,
            self._components,
            offload,
            self._platform,
            has_cache,
            self.ranks.weights,
            apart_from=self._sharded,
        )
        if plan is not None:
            self._planner.note_installed(plan.offload)
        if self._shares_device:
            release_unused(self._platform)


def _refuse_other_weights(checkpoint: Checkpoint, ranks: Mesh) -> None:
    """Refuses copies of a model that differ between nodes, which would run without an error."""
    fingerprint = {name: stored.fingerprint() for name, stored in checkpoint.models.items()}
    fingerprints = ranks.control.all_gather_values(fingerprint)
    for rank, other in enumerate(fingerprints):
        if other != fingerprints[0]:
            raise InputError(
                f"Ranks 0 and {rank} have different weights for {checkpoint.name!r}. Put the same "
                "revision on every node."
            )
