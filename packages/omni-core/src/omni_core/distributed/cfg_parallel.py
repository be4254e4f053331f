"""CFG parallelism: each branch of guidance runs on a rank of its own.

A doubled batch is cut in two. Of two calls, each rank makes one and skips the other. The first
returns stand-ins, so the second rank reaches its call while the first rank is still computing.
Each call thus runs where the pipeline made it, in its cache context and on its own arguments.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from omni_core.api import InputError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.cfg_plans import KNOWN, CfgPlan, cfg_plan_of
from omni_core.distributed.deferred_cfg_output import DeferredCfgOutput, fetched
from omni_core.integrations.step_cache.limits import denoisers
from omni_core.mesh.outcomes import attempt, exchanged
from omni_core.mesh.world import Mesh

_ATTRIBUTE = "_omni_guidance"
_REMEDY = "Leave `cfg_parallel_size` out"


def check(
    parallel: Parallel, settings: Settings, pipeline_class: type, parts: Mapping[str, nn.Module]
) -> None:
    name, branches = pipeline_class.__name__, cfg_plan_of(pipeline_class)
    if branches is None:
        raise InputError(
            f"{name} has no classifier-free guidance that omni can divide. {_REMEDY}. It serves "
            f"the plain pipelines of {'; '.join(own.family for own in KNOWN)}."
        )
    if any(model.config.get("time_cond_proj_dim") for model in denoisers(pipeline_class, parts)):
        raise InputError(f"This model is distilled to run without guidance. {_REMEDY}.")
    if settings.cache and branches.batched:
        raise InputError(
            f"{name} runs both branches as one batch, and a step cache decides for all of a "
            f"batch. {_REMEDY}, or the cache."
        )


def install(pipeline: object, parts: Mapping[str, nn.Module], ranks: Mesh) -> None:
    branches = cfg_plan_of(type(pipeline))
    assert branches is not None
    guidance = vars(pipeline)[_ATTRIBUTE] = _Guidance(branches, ranks)
    for model in denoisers(type(pipeline), parts):
        # Outside its hooks and its `forward`, so that caches and offload see no skipped call.
        order = list(inspect.signature(type(model).forward).parameters)[1:]
        vars(model)["_call_impl"] = partial(guidance.call, model._call_impl, order)


def reset(pipeline: object) -> None:
    """A request may end between two calls."""
    if guidance := vars(pipeline).get(_ATTRIBUTE):
        guidance.waiting = None


@dataclass
class _First:
    """A call whose result only the first rank has, until it is shared."""

    device: torch.device
    outcome: Any = None
    is_shared: bool = False


class _Guidance:
    def __init__(self, branches: CfgPlan, ranks: Mesh) -> None:
        self.waiting: _First | None = None
        self._branches, self._ranks, self._team = branches, ranks, ranks.cfg

    def call(self, inner: Any, order: list[str], /, *args: Any, **more: Any) -> Any:
        given, branches = fetched(dict(zip(order, args, strict=False)) | more), self._branches

        def run() -> Any:
            names = list(given)
            positional, named = names[: len(args)], names[len(args) :]
            return inner(*(given[n] for n in positional), **{n: given[n] for n in named})

        if (first := self.waiting) is not None:
            return self._share(first, self._attempt(run) if self._team.rank else None)
        names = branches.batched.split()
        if names and (size := len(given[names[0]])) > 1:
            given |= {name: self._half(given[name], size) for name in names if name in given}
            device = given[names[0]][0].device
            return _joined(*exchanged(self._team, self._attempt(run), device))
        if branches.form is None:
            return run()
        if given.get("return_dict", True):
            raise RuntimeError(f"This pipeline calls its denoiser in an unknown way. {_REMEDY}.")
        return self._first(run, branches.form(given))

    def _half(self, value: Any, size: int) -> Any:
        start, end = (size * n // 2 for n in (self._team.rank, self._team.rank + 1))
        if self._branches.is_listed:
            return value[start:end]
        # The rest are broadcast over the batch.
        return tree_map_only(Tensor, lambda x: x[start:end] if x.shape[:1] == (size,) else x, value)

    def _first(self, run: Callable[[], Any], form: Any) -> Any:
        likes, structure = tree_flatten(form)
        first = _First(likes[0].device)
        if self._team.rank == 0:
            first.outcome = self._attempt(run)
        self.waiting = first

        def fetch(index: int) -> Any:
            if not first.is_shared:  # It had no second branch.
                self._share(first, None)
            return tree_leaves(first.outcome)[index]

        between = self._branches.between
        leaves = [
            None if like is None else DeferredCfgOutput.of(partial(fetch, index), between, like)
            for index, like in enumerate(likes)
        ]
        return tree_unflatten(leaves, structure)

    def _share(self, first: _First, second: Any) -> Any:
        self.waiting = None
        own = second if self._team.rank else first.outcome
        first.outcome, second = exchanged(self._team, own, first.device)
        first.is_shared = True
        return second

    def _attempt(self, run: Callable[[], Any]) -> Any:
        """If others may be waiting inside the call, only raising ends their wait."""
        return attempt(run) if self._ranks.parallel.denoisers == 2 else run()


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return tuple(map(_joined, first, second))
    if isinstance(first, dict):
        return type(first)(**{name: _joined(first[name], second[name]) for name in first})
    return first + second if isinstance(first, list) else torch.cat([first, second])
