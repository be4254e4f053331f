"""A loaded pipeline, with its adapters and its use of memory set for each request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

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
from omni_core.stages.diffusion.planning import available_memory, prepare
from omni_core.stages.diffusion.rank_loras import refuse_other_loras
from omni_core.weights.offload.strategies import start_request


class LoadedModel:
    def __init__(
        self,
        model: str | Checkpoint,
        settings: Settings,
        platform: Platform,
        expected: Request | None,
        ranks: Mesh,
    ) -> None:
        self._settings, self._platform, self.ranks = settings, platform, ranks
        self._is_planned = "offload" in settings.sources
        self.plan: Plan | None = None
        self._served = False  # Until then, the plan is for a guess.
        checkpoint = Checkpoint(model, settings) if isinstance(model, str) else model
        if ranks.control.size > 1:
            _refuse_other_weights(checkpoint, ranks)
        # Every rank must make the same plan.
        available = min(ranks.control.each(available_memory(settings, platform, ranks.parallel)))
        wanted = settings.sources.keys() & {"offload", "vae_tiling", "lora", "cache"}
        # Whatever can be refused is refused before weights load, unless a model hides its shape.
        wanted |= ranks.degrees.keys()
        early = wanted and checkpoint.skeletons.keys() == checkpoint.models.keys()
        on = settings, platform, available, ranks.parallel
        if early:
            self._planner = prepare(checkpoint, checkpoint.skeletons, *on)
            self.plan = self._plan_for(expected)
        self.pipeline = checkpoint.load(defer_casts=self._is_planned or ranks.pipeline.size > 1)
        self._parts = parts = components(self.pipeline)
        if wanted and not early:
            self._planner = prepare(checkpoint, parts, *on)
            self.plan = self._plan_for(expected)
        route(self.pipeline, settings)
        parallel.install(self.pipeline, parts, ranks)
        self._adapters = features.Adapters(parts, type(self.pipeline), settings.allow_pickle)
        vars(self.pipeline)[ADAPTERS] = self._adapters
        self._adapters.switch(settings.lora, apply=False)
        self._place(self.plan)
        features.tile(parts, settings, platform, self.plan)
        step_cache.install(self.pipeline, parts, settings.cache)

    def check(self, request: Request) -> None:
        self._adapters.edits(self._loras(request))
        self._plan_for(request)

    @contextmanager
    def serving(self, request: Request) -> Iterator[int]:
        """Gives how many samples there is room for at once."""
        refuse_other_loras(self.ranks.control, self._loras(request))
        start_request(self._parts)
        if plan := self._plan_for(request):
            if self.plan is None or plan.offload != self.plan.offload:
                self.plan = None  # Unknown, should this be interrupted.
                self._place(plan)
            self.plan, self._served = plan, True
            features.tile(self._parts, self._settings, self._platform, plan)
        try:
            with self._adapters.trying(self._loras(request)):
                if self.ranks.control.size > 1:
                    # Some draws take no generator. They must agree, and not repeat the noise.
                    torch.manual_seed(request.seed ^ 2**31)
                yield plan.work.batch if plan else request.n
        finally:
            step_cache.reset(self.pipeline)
            cfg_parallel.reset(self.pipeline)

    def plan_anew(self) -> None:
        """A failure may leave ranks with different plans, and so with different batches."""
        self._served = False

    def _loras(self, request: Request) -> Sequence[Lora]:
        own = request.options.get("lora")
        return self._settings.lora if own is None else parse_loras(own)

    def _plan_for(self, request: Request | None) -> Plan | None:
        if not self._is_planned:
            return None
        if request is None:
            return self._planner.for_any_request()
        options: dict[str, Any] = dict(request.options)
        if request.input is not None and self._planner.shapes.follows_its_input:
            width, height = first_picture(request.input).size
            options = {"width": width, "height": height} | options
        return self._planner.for_request(options, request.n, self.plan if self._served else None)

    def _place(self, plan: Plan | None) -> None:
        offload, cached = (plan or self._settings).offload, self._settings.cache is not None
        team = self.ranks.weights
        features.place(self.pipeline, self._parts, offload, self._platform, cached, team)


def _refuse_other_weights(checkpoint: Checkpoint, ranks: Mesh) -> None:
    """Each node has its own copy, and a mixture of two would run without an error."""
    found = ranks.control.each({name: own.fingerprint() for name, own in checkpoint.models.items()})
    if rank := next((rank for rank, own in enumerate(found) if own != found[0]), 0):
        raise InputError(
            f"Ranks 0 and {rank} have different weights for {checkpoint.name!r}. Put the same "
            "revision on every node."
        )
