"""Implements HSDP: each rank holds a shard of each denoiser block, gathered while the block runs.

Groups of ranks replicate one another. That needs no exchange, since there are no gradients.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from omni_core.api import InputError, Platform
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.distributed.pipeline_parallel import is_quantized_by_library
from omni_core.distributed.step_caches import refuse_caches_that_read_tokens
from omni_core.internals.offload import set_placement_hook
from omni_core.internals.torch_modules import wrap_call
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.memory.heap import trim
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.grouped import Arguments
from omni_core.weights.offload.hook import DeviceHook
from omni_core.weights.offload.resident import settle
from omni_core.weights.offload.structure import blocks_of, role_of
from omni_core.weights.offload.weight import weight_of
from omni_core.weights.quantized.resident import repack_resident
from omni_core.weights.sharded import ShardedGroup, sharded_parameters

_KEY = "`use_hsdp`"


def denoisers_of(components: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Returns the components that HSDP shards."""
    return {name: model for name, model in components.items() if role_of(name, model) == "dit"}


def check(
    parallel: Parallel,
    settings: Settings,
    pipeline_class: type,
    components: Mapping[str, nn.Module],
) -> None:
    """Refuses a pipeline whose denoisers cannot be sharded, with these settings."""
    denoisers = denoisers_of(components)
    if not denoisers:
        raise InputError(
            f"This model or stage has no denoiser for {_KEY} to shard. Leave it out, or give it "
            "only to the stage that has one (--stage-overrides)."
        )
    for name, model in denoisers.items():
        if not blocks_of(model):
            raise InputError(f"{name} has no list of blocks for {_KEY} to shard. Leave it out.")
        if any(map(is_quantized_by_library, model.modules())):
            raise InputError(
                f"{_KEY} cannot shard the quantized weights of {name}, which another library "
                "holds. Leave it out, or use `quantization` on a float checkpoint."
            )
    if settings.cache is not None and parallel.cfg > 1:
        raise InputError(
            f"{_KEY} with `cfg_parallel_size` cannot have a step cache, under which the two "
            "branches may run different blocks. Leave one of the three out."
        )
    refuse_caches_that_read_tokens(settings, _KEY)


def describe(parallel: Parallel, components: Mapping[str, nn.Module]) -> list[str]:
    """Returns a line for each sharded denoiser, for `explain` and `omni plan`."""
    if parallel.hsdp_shards == 1:
        return []
    text = f"blocks sharded among {parallel.hsdp_shards} ranks by HSDP"
    return [f"{name}: {text}" for name in denoisers_of(components)]


def install(
    components: Mapping[str, nn.Module], ranks: RankGroup, platform: Platform, has_step_cache: bool
) -> None:
    """Puts each denoiser on the device for good: a shard of its blocks, and the rest of it whole.

    It comes after routing, and before CFG parallelism and step caches.
    """
    denoisers = denoisers_of(components)
    on_demand.install(denoisers, platform)
    for model in dict.fromkeys(denoisers.values()):
        groups = {
            block: ShardedGroup([weight_of(each) for each in parameters], platform, ranks)
            for block, parameters in sharded_parameters(model, has_step_cache).items()
        }
        schedule = _GatherSchedule(list(groups.values()))
        for block, group in groups.items():
            Gate.attach(block, schedule, group)
        wrap_call(model, partial(partial, schedule.run_denoiser))
        # While a text encoder is offloaded, a pipeline asks every component's hook for the device.
        set_placement_hook(model, DeviceHook(platform.device()))
    settle(denoisers, platform.device())
    repack_resident(denoisers, platform)
    trim()


class _GatherSchedule:
    """Gathers each block of one denoiser as its `Gate` opens, and the next one meanwhile.

    What it gathers depends only on the order in which blocks have run, so the ranks agree.
    """

    def __init__(self, groups: list[ShardedGroup]) -> None:
        self.lock = threading.RLock()
        self._successors: dict[ShardedGroup | None, ShardedGroup | None] = dict(pairwise(groups))
        self._previous: ShardedGroup | None = None
        self._prefetching: ShardedGroup | None = None

    def run_denoiser(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the denoiser, and leaves none of its blocks gathered."""
        try:
            return call(*args, **kwargs)
        finally:
            self._advance_to(None)

    def enter(self, group: ShardedGroup, args: Any, kwargs: dict[str, Any]) -> Arguments:
        if not group.loaded:
            self._advance_to(group)
            group.load()
            successor = self._successors.get(group)
            if successor is not None and successor is not group:
                self._prefetching = successor
                successor.prefetch(None)
        return args, kwargs

    def leave(self, group: ShardedGroup) -> None:
        group.evict()

    def _advance_to(self, group: ShardedGroup | None) -> None:
        """Learns what follows the previous block, which is not always the next in the list."""
        self._successors[self._previous] = group
        self._previous = group
        prefetched, self._prefetching = self._prefetching, None
        if prefetched is not None and prefetched is not group:
            prefetched.evict()
