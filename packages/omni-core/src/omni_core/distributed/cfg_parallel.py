"""Implements CFG parallelism, in which each branch of guidance runs on a rank of its own.

A pipeline that calls its denoiser once, on a doubled batch, has that batch cut in two.

Where a pipeline calls it twice, rank 0 runs the first call and rank 1 the second. The first call
returns stand-ins, so rank 1 reaches the second while rank 0 is still computing. Each call thus runs
where the pipeline made it, in its cache context and on its own arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.cfg_plans import CfgPlan, cfg_plan_of
from omni_core.distributed.deferred_cfg_output import DeferredCfgOutput, fetch_deferred
from omni_core.integrations.patch import parameter_names
from omni_core.integrations.step_cache.limits import denoisers
from omni_core.internals.torch_modules import wrap_call
from omni_core.internals.torch_pytree import (
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from omni_core.mesh.outcomes import exchange_outcomes, result_or_error
from omni_core.mesh.world import Mesh
from omni_core.plugin.families import family_table

_ATTRIBUTE = "_omni_guidance"
_REMEDY = "Leave `cfg_parallel_size` out"
_BRANCHES = 2


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a pipeline whose guidance cannot be divided, with these settings."""
    name = pipeline_class.__name__
    plan = cfg_plan_of(pipeline_class)
    if plan is None:
        titles = dict.fromkeys(known.title for known in family_table("cfg_plans").values())
        raise InputError(
            f"{name} has no classifier-free guidance that omni can divide. {_REMEDY}. It serves "
            f"the plain pipelines of {'; '.join(titles)}."
        )
    for model in denoisers(pipeline_class, components):
        if getattr(model, "config", {}).get("time_cond_proj_dim"):
            raise InputError(f"This model is distilled to run without guidance. {_REMEDY}.")
    if settings.cache and plan.batched_arguments:
        raise InputError(
            f"{name} runs both branches as one batch, and a step cache decides for all of a "
            f"batch. {_REMEDY}, or the cache."
        )


def install(pipeline: object, components: Mapping[str, nn.Module], mesh: Mesh) -> None:
    """Makes each denoiser of a checked pipeline compute only this rank's branch."""
    plan = cfg_plan_of(type(pipeline))
    assert plan is not None
    guidance = _DividedGuidance(plan, mesh)
    vars(pipeline)[_ATTRIBUTE] = guidance
    for model in denoisers(type(pipeline), components):
        guidance.wrap(model)


def reset(pipeline: object) -> None:
    """Forgets a first call that still waits for its second, as when a request ends between them."""
    guidance = vars(pipeline).get(_ATTRIBUTE)
    if guidance is not None:
        guidance.first_call = None


@dataclass
class _FirstCall:
    """The first of two calls, whose outcome only the first rank has until it is shared."""

    device: torch.device
    outcome: Any = None
    """Its result, or its error."""
    is_shared: bool = False


class _DividedGuidance:
    """Divides the calls that one pipeline makes of its denoisers between two ranks."""

    def __init__(self, plan: CfgPlan, mesh: Mesh) -> None:
        self.first_call: _FirstCall | None = None
        """The call that waits for its second, if there is one."""
        self._plan = plan
        self._shares_weights = mesh.parallel.hsdp_shards > 1
        self._runs_alone = mesh.parallel.denoisers == _BRANCHES and not self._shares_weights
        """Whether no other rank waits for this one inside a call of the denoiser."""
        self._group = mesh.cfg

    def wrap(self, model: nn.Module) -> None:
        """Intercepts calls outside the model's hooks, so caches and offload see no skipped one."""
        names = parameter_names(type(model).forward)
        wrap_call(model, lambda denoise: partial(self._call, denoise, names))

    def _call(
        self, denoise: Callable[..., Any], names: Sequence[str], /, *args: Any, **kwargs: Any
    ) -> Any:
        plan = self._plan
        positional = dict(zip(names, args, strict=False))
        arguments = fetch_deferred(positional | kwargs)

        def run() -> Any:
            keywords = {name: arguments[name] for name in kwargs}
            return denoise(*(arguments[name] for name in positional), **keywords)

        if self.first_call is not None:  # So this is the second.
            outcome = self._attempt(run) if self._group.rank == 1 else None
            return self._share(self.first_call, outcome)

        batch_size = len(arguments[plan.batched_arguments[0]]) if plan.batched_arguments else 0
        if batch_size > 1:
            for name in plan.batched_arguments:
                if name in arguments:
                    arguments[name] = self._half_of(arguments[name], batch_size)
            device = arguments[plan.batched_arguments[0]][0].device
            return _join_halves(*exchange_outcomes(self._group, self._attempt(run), device))

        if not plan.outputs_like:
            return run()
        if arguments.get("return_dict", True):
            raise RuntimeError(f"This pipeline calls its denoiser in an unknown way. {_REMEDY}.")
        return self._start_first_call(run, tuple(arguments.get(name) for name in plan.outputs_like))

    def _half_of(self, argument: Any, batch_size: int) -> Any:
        """Returns this rank's samples of a batched argument."""
        rank = self._group.rank
        samples = slice(batch_size * rank // _BRANCHES, batch_size * (rank + 1) // _BRANCHES)
        if self._plan.batches_are_lists:
            return argument[samples]

        def cut(x: Tensor) -> Tensor:
            has_row_per_sample = x.shape[:1] == (batch_size,)  # Any other is broadcast.
            return x[samples] if has_row_per_sample else x

        return tree_map_only(Tensor, cut, argument)

    def _start_first_call(self, run: Callable[[], Any], latents: tuple[Any, ...]) -> Any:
        """Runs the call on the first rank. On both, it returns stand-ins shaped like `latents`."""
        templates, structure = tree_flatten(latents)
        first_call = _FirstCall(templates[0].device)
        if self._group.rank == 0:
            first_call.outcome = self._attempt(run)
        self.first_call = first_call

        def fetch(index: int) -> Any:
            if not first_call.is_shared:  # Its result is needed, and no second call has come.
                if self._shares_weights and self._group.rank == 1:
                    run()  # The first rank is waiting in its call for this rank's shards.
                self._share(first_call, None)
            return tree_leaves(first_call.outcome)[index]

        deferred = self._plan.deferred_operations
        stand_ins = [
            None if like is None else DeferredCfgOutput.of(partial(fetch, index), deferred, like)
            for index, like in enumerate(templates)
        ]
        return tree_unflatten(stand_ins, structure)

    def _share(self, first_call: _FirstCall, second_outcome: Any) -> Any:
        """Gives both ranks both calls' results, and returns the second's."""
        self.first_call = None
        local_outcome = first_call.outcome if self._group.rank == 0 else second_outcome
        first_call.outcome, second = exchange_outcomes(
            self._group, local_outcome, first_call.device
        )
        first_call.is_shared = True
        return second

    def _attempt(self, run: Callable[[], Any]) -> Any:
        """Returns the call's result, or its error for the other branch's rank to hear of."""
        if self._runs_alone:
            return result_or_error(run)
        # Other ranks may be waiting inside the call, and only raising ends that wait.
        return run()


def _join_halves(first: Any, second: Any) -> Any:
    """Returns the denoiser's output for a whole batch, given its outputs for the two halves."""
    if isinstance(first, tuple):
        return tuple(map(_join_halves, first, second))
    if isinstance(first, dict):
        return type(first)(**{name: _join_halves(first[name], second[name]) for name in first})
    if isinstance(first, list):
        return first + second
    return torch.cat([first, second])
