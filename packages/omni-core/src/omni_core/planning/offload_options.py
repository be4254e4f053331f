"""Lists the offloads that a plan may use, and asks each one's strategy what its weights take."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import nn

from omni_core.api.offload import ComponentSize, OffloadEstimate
from omni_core.config.offload import ROLES, Offload
from omni_core.weights.offload import on_demand, structure
from omni_core.weights.offload.choice import OffloadContext, is_removable
from omni_core.weights.sharded import BLOCKS_AT_ONCE, sharded_parameters

LAYER_OFFLOAD = Offload(mode="layer", components=ROLES)
_OMNIS_FASTEST_FIRST = (
    Offload(mode="layer", components=("text_encoder",)),
    Offload(mode="module", components=ROLES),
    Offload(mode="module", components=(*ROLES, "vae")),
    LAYER_OFFLOAD,
)


class WeightMemory(NamedTuple):
    """WeightMemory is what a model's weights take on the device, under one offload."""

    resident_bytes: int
    running_bytes: Mapping[str, int]
    """By component, what is added while that one runs."""

    @property
    def peak_bytes(self) -> int:
        """The most that they take at once."""
        return self.resident_bytes + max(self.running_bytes.values(), default=0)


class OffloadCandidates:
    """OffloadCandidates says which offloads can work for one model, and what each would take."""

    def __init__(self, context: OffloadContext, copied: Collection[str]) -> None:
        """`copied` names the components whose weights cannot be used where the file maps them."""
        self._context = context
        # A pipeline may list one module under two names, and it counts once.
        names = {component: name for name, component in context.components.items()}
        self.sizes = {
            name: _sizes_by_rank(name, component, name in copied, context.parallel.pipeline)
            for component, name in names.items()
        }
        """For each distinct component, its size on each rank that holds different blocks of it."""
        self._sharded_blocks = {
            name: _sharded_block_bytes(name, component, context)
            for component, name in names.items()
        }
        self._memory: dict[Offload, WeightMemory | None] = {}

    @cached_property
    def automatic(self) -> Sequence[Offload]:
        """What `offload: auto` chooses from, in the order in which it tries them.

        A backend's strategies come before omni's, since they were written for its device.
        """
        names = self._context.platform.offload_strategies()
        omnis = [offload for offload in _OMNIS_FASTEST_FIRST if offload.mode in names]
        omnis_names = {offload.mode for offload in omnis}
        others = [Offload(mode=name, components=ROLES) for name in names if name not in omnis_names]
        return [offload for offload in (Offload(), *others, *omnis) if self.is_usable(offload)]

    def bytes_on_other_ranks(self, name: str) -> int:
        """Returns how much of a component's size HSDP leaves to other ranks."""
        sharded = sum(self._sharded_blocks[name])
        return sharded - sharded // self._context.parallel.hsdp_shards

    def is_usable(self, offload: Offload) -> bool:
        """Returns whether an offload works for this model, and can say what memory it takes."""
        return self._context.obstacle(offload) is None and self.memory(offload) is not None

    def is_permanent(self, offload: Offload) -> bool:
        """Returns whether an offload, once installed, could not be replaced by another."""
        return offload.mode != "none" and not is_removable(self._context.strategy(offload))

    def memory(self, offload: Offload) -> WeightMemory | None:
        """Returns what the weights take on the rank that needs most, or None if that is unknown."""
        if offload not in self._memory:
            self._memory[offload] = self._estimate(offload)
        return self._memory[offload]

    def _estimate(self, offload: Offload) -> WeightMemory | None:
        strategy = None if offload.mode == "none" else self._context.strategy(offload)
        resident_bytes = 0
        running_bytes = {}
        for name, sizes in self.sizes.items():
            estimates = []
            for size in sizes:
                estimate: OffloadEstimate | None = OffloadEstimate(size.total_bytes, 0)
                if strategy is not None:
                    estimate = strategy.estimate(size, self._context.platform)
                if estimate is None:
                    return None
                estimates.append(estimate)
            resident_bytes += max(int(resident) for resident, _ in estimates)
            running_bytes[name] = max(int(running) for _, running in estimates)
            resident_bytes -= self.bytes_on_other_ranks(name)
            running_bytes[name] += BLOCKS_AT_ONCE * max(self._sharded_blocks[name], default=0)
        return WeightMemory(resident_bytes, running_bytes)


def _sharded_block_bytes(name: str, component: nn.Module, context: OffloadContext) -> list[int]:
    """Returns the whole size of each of a component's blocks that HSDP shards."""
    if context.parallel.hsdp_shards == 1 or structure.role_of(name, component) != "dit":
        return []
    blocks = sharded_parameters(component, context.step_cache).values()
    return [sum(parameter.nbytes for parameter in parameters) for parameters in blocks]


def _sizes_by_rank(
    name: str, component: nn.Module, is_copied: bool, pipeline_ranks: int
) -> list[ComponentSize]:
    role = structure.role_of(name, component)
    blocks = structure.blocks_of(component)
    other_bytes = structure.parameter_bytes(component) - sum(map(structure.parameter_bytes, blocks))
    other_bytes += sum(buffer.nbytes for buffer in component.buffers())
    if not is_copied:  # Then only the pages that are read take memory.
        other_bytes -= _rarely_read_bytes(component, role)
    # Modules that are loaded on demand visit the device one at a time.
    other_bytes += max(map(structure.parameter_bytes, on_demand.modules_of(component)), default=0)
    is_divided = role == "dit" and pipeline_ranks > 1
    runs = structure.split_blocks(blocks, pipeline_ranks) if is_divided else [blocks]
    return [
        ComponentSize(
            name=name,
            role=role,
            block_bytes=tuple(
                structure.parameter_bytes(block) - on_demand.bytes_of(block) for block in run
            ),
            other_bytes=other_bytes,
            is_copied=is_copied,
        )
        for run in runs
    ]


def _rarely_read_bytes(component: nn.Module, role: str | None) -> int:
    """Returns the size of a component's embedding tables, and of a VAE's encoder."""
    modules = nn.ModuleList(m for m in component.modules() if isinstance(m, nn.Embedding))
    encoder = getattr(component, "encoder", None)
    if role == "vae" and encoder is not None:
        modules.append(encoder)
    return structure.parameter_bytes(modules)
