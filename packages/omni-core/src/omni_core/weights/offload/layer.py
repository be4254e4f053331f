"""The "layer" offload strategy."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from omni_core.api import Platform
from omni_core.api.offload import ComponentSize, OffloadEstimate
from omni_core.weights.memory.heap import trim
from omni_core.weights.offload.gate import Gate
from omni_core.weights.offload.gathered import GatheredGroup
from omni_core.weights.offload.group import WeightGroup, has_device_memory
from omni_core.weights.offload.grouped import Arguments, GroupedOffload
from omni_core.weights.offload.host import add_staging_ring
from omni_core.weights.offload.structure import blocks_of, role_of
from omni_core.weights.offload.weight import is_elsewhere, ordinary_tensors

_TRIM_EVERY_BLOCKS = 16


class LayerOffload(GroupedOffload):
    """LayerOffload keeps one block on the device at a time, and copies the next meanwhile."""

    abilities = GroupedOffload.abilities | {"resident_layers", "allgather"}

    _successors: dict[WeightGroup, WeightGroup]
    """For each block's group, the one that is expected to run next."""
    _previous: WeightGroup | None
    """The group that loaded last."""
    _prefetching: WeightGroup | None

    def refusal(self, components: Mapping[str, nn.Module], platform: Platform) -> str | None:
        if reason := super().refusal(components, platform):
            return reason
        offloaded = self._offloaded(components)
        block_counts = {name: len(blocks_of(component)) for name, component in offloaded.items()}
        resident_layers = self.options.resident_layers
        for name, count in block_counts.items():
            is_denoiser = role_of(name, offloaded[name]) == "dit"
            if count == 0 and (is_denoiser or not any(block_counts.values())):
                return f"{name} has no list of blocks"
            if is_denoiser and resident_layers > count:
                return f"`resident_layers` is {resident_layers}, and {name} has {count}"
        return None

    def estimate(self, component: ComponentSize, platform: Platform) -> OffloadEstimate:
        if not self._is_offloaded(component.name, component.role):
            return OffloadEstimate(resident_bytes=component.total_bytes, running_bytes=0)
        streamed = component.block_bytes[self._resident_layers(component.role) :]
        resident_bytes = max(component.total_bytes - sum(streamed), 0)
        blocks_at_once: float
        if has_device_memory(platform):
            blocks_at_once = 2  # The one that runs, and the one that is prefetched.
        elif self._is_gathered(component.name):
            # The host is the device. It has its share, two blocks, and the collective's own copy.
            resident_bytes += sum(streamed) // self.options.allgather_ranks
            blocks_at_once = 3
        elif component.is_copied:
            blocks_at_once = 1.25  # The copy, and the file's pages of the weight being copied.
        else:
            blocks_at_once = 1
        return OffloadEstimate(resident_bytes, int(blocks_at_once * max(streamed, default=0)))

    def describe(self, component: nn.Module) -> str | None:
        groups = [group for group in self.groups.get(component, ()) if group.weights]
        if not groups:
            return None
        text = f"{self.options.name} offload of {len(groups)} blocks"
        if isinstance(groups[0], GatheredGroup):
            text += f", gathered from {self.options.allgather_ranks} ranks"
        if any(group.ring for group in groups):
            text += ", through a staging ring"
        return f"{text}, {sum(group.loads for group in groups)} loads"

    def start_request(self) -> None:
        # What is prefetched decides which collectives are made, so all ranks must start alike,
        # wherever each left the last request.
        if self.options.allgather and self.options.allgather_ranks > 1:
            self._end_sequence()
            self._successors = dict(self._listed_successors)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, group: WeightGroup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not group.loaded:
            if self._previous is not None:
                # Blocks need not run in the order in which they are listed, so it is learnt.
                self._successors[self._previous] = group
            self._drop_prefetch(unless=group)
            if group.ring:  # If it was not expected, it too is copied without a wait per weight.
                group.prefetch(self._stream)
            group.load()
            self._previous = group
            self._prefetching = None
            successor = self._successors.get(group, group)
            if successor is not group:
                self._prefetching = successor
                successor.prefetch(self._stream)
                if successor.ring:  # Staging reads the file at once, so the disk must be ahead.
                    self._successors.get(successor, successor).read_ahead()
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, group: WeightGroup) -> None:
        group.evict()
        self._blocks_run += 1
        if self._stream is None and self._blocks_run % _TRIM_EVERY_BLOCKS == 0:
            trim()

    def before_vae(self, vae: nn.Module) -> None:
        self._end_sequence()

    def _reset(self) -> None:
        self._blocks_run = 0
        self._listed_successors: dict[WeightGroup, WeightGroup] = {}
        self._successors = {}
        self._previous = None
        self._prefetching = None
        self._stream = self.platform.stream() if has_device_memory(self.platform) else None

    def _move_to_host(self, groups: list[WeightGroup]) -> None:
        super()._move_to_host(groups)
        if self._stream is not None and self.options.pin_memory:
            with ordinary_tensors():
                add_staging_ring(groups, self.platform)

    def _resident_layers(self, role: str | None) -> int:
        if role != "dit":
            return 0
        # A step cache reads the first block's weights to decide whether to skip the others.
        return max(self.options.resident_layers, 1 if self.options.step_cache else 0)

    def _units_of(self, component: nn.Module, role: str | None) -> list[nn.Module]:
        local_blocks = [
            block
            for block in blocks_of(component)
            if not any(map(is_elsewhere, block.parameters()))
        ]
        return local_blocks[self._resident_layers(role) :]

    def _add_gates(
        self, component: nn.Module, role: str | None, groups: dict[nn.Module, WeightGroup]
    ) -> None:
        order = list(groups.values())
        if role == "dit":
            order += order[:1]  # The next timestep starts again from the first block.
        self._listed_successors.update(pairwise(order))
        self._successors.update(pairwise(order))
        for block, group in groups.items():
            Gate.attach(block, self, group)

    def _end_sequence(self) -> None:
        """Frees the prefetched block, and learns no order from whichever block runs next."""
        self._drop_prefetch(unless=None)
        self._previous = None

    def _drop_prefetch(self, unless: WeightGroup | None) -> None:
        """Evicts the prefetched group, unless it is the one that is about to load."""
        if self._prefetching is not None and self._prefetching is not unless:
            self._prefetching.evict()
        self._prefetching = unless
