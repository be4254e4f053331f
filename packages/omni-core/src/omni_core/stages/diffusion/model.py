"""Loads a pipeline, and sets its adapters and its use of memory for each request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError, Platform, Request
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.lora import Lora, parse_loras
from omni_core.config.settings import Settings
from omni_core.distributed import cfg_parallel, parallel
from omni_core.integrations import features
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.routing import components, route
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.mesh.world import Mesh
from omni_core.planning.planner import Plan
from omni_core.stages.diffusion.arguments import first_picture
from omni_core.stages.diffusion.planning import available_memory, layers_to_quantize, make_planner
from omni_core.stages.diffusion.rank_loras import refuse_other_loras
from omni_core.weights.offload.choice import check_name
from omni_core.weights.offload.strategies import start_request
from omni_core.weights.quantized.conversion import quantize_layers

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
    ) -> None:
        """Loads the model, with its memory planned for the `expected` request or for any."""
        check_name(settings, platform)
        self._settings = settings
        self._platform = platform
        self.ranks = ranks
        self.plan: Plan | None = None
        """The plan in force, if memory is planned."""
        self._is_planned = "offload" in settings.sources
        self._has_served = False  # Until then, the plan is only for an expected request.

        checkpoint = Checkpoint(model, settings) if isinstance(model, str) else model
        if ranks.control.size > 1:
            _refuse_other_weights(checkpoint, ranks)
        # Every rank must make the same plan.
        available = min(
            ranks.control.all_gather_values(available_memory(settings, platform, ranks.parallel))
        )

        def check_and_plan(models: Mapping[str, nn.Module]) -> None:
            self._planner = make_planner(
                checkpoint, models, settings, platform, available, ranks.parallel
            )
            self.plan = self._plan_for(expected)

        needs_check = bool(settings.sources.keys() & _CHECKED_SETTINGS or ranks.degrees)
        # Settings are checked before the weights load, if every component has a skeleton.
        checks_early = needs_check and checkpoint.skeletons.keys() == checkpoint.models.keys()
        if checks_early:
            check_and_plan(checkpoint.skeletons)
        quantizes = settings.quantization_on_load is not None
        defer_casts = self._is_planned or ranks.pipeline.size > 1 or quantizes
        self.pipeline = checkpoint.load(defer_casts=defer_casts)
        self._components = components(self.pipeline)
        if needs_check and not checks_early:
            check_and_plan(self._components)
        self._optimize()

    def _optimize(self) -> None:
        pipeline = self.pipeline
        settings = self._settings
        # What will be offloaded, or left to other ranks, may not fit in memory even when quantized.
        offload = settings.offload if self.plan is None else self.plan.offload
        to_file = offload.mode != "none" or self.ranks.pipeline.size > 1
        quantize_layers(layers_to_quantize(settings, self._components), self._platform, to_file)
        route(pipeline, settings)
        parallel.install(pipeline, self._components, self.ranks)
        self._adapters = features.FusedLoras(
            self._components, type(pipeline), settings.allow_pickle
        )
        vars(pipeline)[ADAPTERS] = self._adapters
        self._adapters.switch(settings.lora, apply=False)
        self._place(self.plan)
        features.install_tiling(self._components, settings, self._platform, self.plan)
        step_cache.install(pipeline, self._components, settings.cache)

    def check(self, request: Request) -> None:
        """Refuses a request whose LoRAs do not fit the model, or that no plan has room for."""
        self._adapters.edits(self._loras(request))
        self._plan_for(request)

    @contextmanager
    def serving(self, request: Request) -> Iterator[int]:
        """Applies a request's memory plan and LoRAs, and yields how many samples fit at once."""
        refuse_other_loras(self.ranks.control, self._loras(request))
        start_request(self._components)
        plan = self._plan_for(request)
        if plan is not None:
            self._adopt(plan)
        try:
            with self._adapters.trying(self._loras(request)):
                if self.ranks.control.size > 1:
                    # Some draws take no generator, and the ranks must agree on those too.
                    torch.manual_seed(request.seed ^ _GLOBAL_SEED_FLIP)
                yield plan.work.batch if plan else request.n
        finally:
            step_cache.reset(self.pipeline)
            cfg_parallel.reset(self.pipeline)

    def plan_anew(self) -> None:
        """Makes the next request's plan independent of the one in force.

        A failure may leave ranks with different plans, and so with different batches.
        """
        self._has_served = False

    def _loras(self, request: Request) -> Sequence[Lora]:
        requested = request.options.get("lora")
        return self._settings.lora if requested is None else parse_loras(requested)

    def _plan_for(self, request: Request | None) -> Plan | None:
        if not self._is_planned:
            return None
        if request is None:
            return self._planner.for_any_request()
        options: dict[str, Any] = dict(request.options)
        if request.input is not None and self._planner.shapes.follows_its_input:
            width, height = first_picture(request.input).size
            options = {"width": width, "height": height} | options
        current = self.plan if self._has_served else None
        return self._planner.for_request(options, request.n, current)

    def _adopt(self, plan: Plan) -> None:
        if self.plan is None or plan.offload != self.plan.offload:
            self.plan = None  # If moving the weights is interrupted, no plan describes them.
            self._place(plan)
        self.plan = plan
        self._has_served = True
        features.install_tiling(self._components, self._settings, self._platform, plan)

    def _place(self, plan: Plan | None) -> None:
        """Puts the weights where the plan wants them, or without one where the settings do."""
        offload = self._settings.offload if plan is None else plan.offload
        has_cache = self._settings.cache is not None
        features.place_weights(
            self.pipeline, self._components, offload, self._platform, has_cache, self.ranks.weights
        )
        if plan is not None:
            self._planner.note_installed(plan.offload)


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
