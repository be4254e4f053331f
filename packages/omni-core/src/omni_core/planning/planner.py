"""Picks the fastest offload and tiling whose expected peak fits the memory that there is."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from omni_core.api import InputError, Platform
from omni_core.config.cache import held_copies
from omni_core.config.offload import ROLES, Offload
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.config.values import in_bytes
from omni_core.planning import vae_memory
from omni_core.planning.work import Shapes, Work
from omni_core.vae.method import Method, Room
from omni_core.weights.offload import structure
from omni_core.weights.offload.group import is_separate

_OVERHEAD = 96 * 2**20  # Code and scratch that libraries take on first use.
_FILL = 0.9  # Optional uses of memory stop here, since the figures are estimates.
_GOOD_TILES = (512, 256, 0)  # Smaller tiles cost more time than offload does.
_FASTEST_FIRST = (
    Offload(),
    Offload(mode="layer", components=("text_encoder",)),
    Offload(mode="module", components=ROLES),
    Offload(mode="module", components=(*ROLES, "vae")),
    Offload(mode="layer", components=ROLES),
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    offload: Offload
    work: Work
    peak: int
    """Bytes on the device, beyond what the process holds before it loads the model."""
    available: float
    vae_room: Room
    vae_method: Method
    """How each sample is decoded."""

    @property
    def tile(self) -> int | None:
        """In pixels: the side of a tile, or the height of a band. None if the VAE runs whole."""
        return self.vae_method.tile

    @property
    def fits(self) -> bool:
        return self.peak <= self.available


class _Part(NamedTuple):
    role: str | None
    module: nn.Module
    size: int
    """Apart from its blocks."""
    runs: list[list[int]]
    """The size of each block, for each rank that holds other blocks."""
    itemsize: int


class Planner:
    """The components may be on the meta device."""

    def __init__(
        self,
        pipeline_class: type | None,
        components: Mapping[str, nn.Module],
        settings: Settings,
        platform: Platform,
        available: float,
        *,
        declared: Collection[str],
        fixed: int = 0,
        copied: Collection[str] = (),
        parallel: Parallel | None = None,
    ) -> None:
        """`fixed` counts other bytes that stay on the device. `copied` names the components whose
        weights cannot be used where the file maps them. Figures are for the rank that needs the
        most, so that all make the same plan."""
        self._parallel = parallel or Parallel()
        self.shapes = Shapes(pipeline_class, components)
        self.available = available
        self._components, self._declared = components, declared
        self._settings, self._platform, self._fixed = settings, platform, fixed + _OVERHEAD
        self._copied = set(components if is_separate(platform) else copied)
        self._parts = {
            name: self._part(name, module)
            for module, name in {module: name for name, module in components.items()}.items()
        }
        self.weights = fixed + sum(map(structure.size_of, set(components.values())))
        for part in self._parts.values():
            self.weights -= sum(map(sum, part.runs)) - max(map(sum, part.runs))

    def choose(self, work: Work) -> Plan:
        """Approximate tiles come after every exact plan. The leanest plan if none fits."""
        options, estimate = list(self._options()), cache(partial(self.estimate, work=work))
        for may_approximate, tile, offload in product((False, True), _GOOD_TILES, options):
            plan = estimate(offload)
            if self._serves(plan, tile, may_approximate):
                return self._with_resident_layers(plan)
        return min(map(estimate, options), key=lambda plan: plan.peak)

    def _serves(self, plan: Plan, smallest_tile: int, may_approximate: bool) -> bool:
        method = plan.vae_method
        if method.tile is None or method.bands is not None or self._tiles_are_chosen():
            return plan.fits
        is_allowed = may_approximate or not method.is_approximate
        return plan.fits and is_allowed and method.tile >= smallest_tile

    def _tiles_are_chosen(self) -> bool:
        """Whether the user or the model has settled the tiles, whatever the memory."""
        return vae_memory.tiles_are_chosen(self.shapes, self._settings)

    def for_request(self, options: Mapping[str, Any], n: int, current: Plan | None = None) -> Plan:
        """Keeps the current offload while it serves. Batches only what there is room for."""
        work = self.shapes.work(options)
        plan = current and self.estimate(current.offload, work)
        if not plan or not self._serves(plan, _GOOD_TILES[1], may_approximate=False):
            plan = self.choose(work)
        if not plan.fits:
            raise self._refusal(plan)
        for batch in range(min(n, self.shapes.best_batch(work)), 1, -1):
            batched = self.estimate(plan.offload, replace(work, batch=batch))
            if batched.peak <= _FILL * self.available and batched.tile == plan.tile:
                return batched
        return plan

    def for_any_request(self) -> Plan:
        """For the pipeline's default size, or if that cannot fit, for the smallest."""
        plan = self.choose(self.shapes.work({}))
        if not plan.fits:
            plan = self.estimate(plan.offload, Work(width=1, height=1))
        if not plan.fits:
            raise self._refusal(plan)
        return plan

    def _refusal(self, plan: Plan) -> InputError:
        chosen = "" if self._settings.offload.mode == "auto" else "--offload auto, "
        size = plan.work if plan.work.width > 1 else "any size"
        given = "--max-memory allows" if self._settings.max_memory else "there are"
        return InputError(
            f"At {size} this model needs {in_bytes(plan.peak, exactly=True)} with offload "
            f"{plan.offload.mode!r}, and {given} {in_bytes(int(plan.available), exactly=True)}. "
            f"Try {chosen}a smaller size or dtype, or more memory (--max-memory overrides the "
            "free memory)."
        )

    def estimate(self, offload: Offload, work: Work) -> Plan:
        placed = {name: self._placed(name, offload) for name in self._parts}
        resident = sum(kept for kept, _ in placed.values())
        peak, room, method = 0, Room(usable=math.inf, reserve=0), Method(peak_bytes=0)
        for name, part in self._parts.items():
            held = self._fixed + resident + placed[name][1]
            if part.module is not self.shapes.vae and part.role != "vae":
                held += self._activations(part, work)
            elif structure.unwrapped(part.module) is self.shapes.vae:
                held += vae_memory.output_bytes(self.shapes, self._settings, work)
                reserve = (1 - _FILL) * self.available
                room = Room(usable=_FILL * self.available - held, reserve=reserve)
                method = vae_memory.decode_method(
                    self.shapes,
                    self._settings,
                    work,
                    room,
                    self._platform,
                    self._parallel.vae,
                    part.itemsize,
                )
                held += method.peak_bytes * vae_memory.decoded_at_once(
                    self.shapes, self._settings, work, room, method
                )
            peak = max(peak, held)
        return Plan(
            offload=offload,
            work=work,
            peak=peak or self._fixed,
            available=self.available,
            vae_room=room,
            vae_method=method,
        )

    def _options(self) -> Iterator[Offload]:
        wanted = self._settings.offload
        if wanted.mode != "auto":
            yield wanted
            return
        for offload in _FASTEST_FIRST:
            if not structure.obstacle(offload, self._components, self._declared):
                yield offload

    def _with_resident_layers(self, plan: Plan) -> Plan:
        if self._settings.offload.mode != "auto" or plan.offload != _FASTEST_FIRST[-1]:
            return plan
        while True:
            more = replace(plan.offload, resident_layers=plan.offload.resident_layers + 1)
            if structure.obstacle(more, self._components, self._declared):
                return plan
            fuller = self.estimate(more, plan.work)
            if fuller.peak > _FILL * self.available or fuller.tile != plan.tile:
                return plan
            plan = fuller

    def _part(self, name: str, module: nn.Module) -> _Part:
        role, size = structure.role_of(name, module), structure.size_of(module)
        if name not in self._copied:  # Then only the pages that are read take memory.
            unread = [m for m in module.modules() if isinstance(m, nn.Embedding)]
            unread += [module.encoder] if role == "vae" and hasattr(module, "encoder") else []  # type: ignore[list-item]
            size -= structure.size_of(nn.ModuleList(unread))
        size += sum(buffer.nbytes for buffer in module.buffers())
        largest = max(module.parameters(), key=torch.numel, default=torch.empty(0))
        blocks = structure.blocks_of(module)
        is_divided = role == "dit" and self._parallel.pipeline > 1
        runs = structure.runs_of(blocks, self._parallel.pipeline) if is_divided else [blocks]
        sizes = [list(map(structure.size_of, run)) for run in runs]
        return _Part(role, module, size - sum(map(sum, sizes)), sizes, largest.itemsize)

    def _placed(self, name: str, offload: Offload) -> tuple[int, int]:
        """The bytes that stay on the device, and those that are added while it runs."""
        stays, added = zip(
            *(self._run(name, offload, run) for run in self._parts[name].runs), strict=True
        )
        return max(stays), max(added)

    def _run(self, name: str, offload: Offload, blocks: list[int]) -> tuple[int, int]:
        part = self._parts[name]
        size = part.size + sum(blocks)
        if part.role not in offload.components:
            return size, 0
        if offload.mode == "module":
            return 0, size
        kept = max(offload.resident_layers, bool(self._settings.cache)) * (part.role == "dit")
        streamed = blocks[kept:]
        at_once = 2 if is_separate(self._platform) else 1.25 if name in self._copied else 1
        stays, shares = max(size - sum(streamed), 0), self._parallel.weight_shares
        if part.role in offload.allgather and shares > 1 and not is_separate(self._platform):
            # The host is the device. It has its share, two blocks, and the collective's own copy.
            stays, at_once = stays + sum(streamed) // shares, 3
        return stays, int(at_once * max(streamed, default=0))

    def _activations(self, part: _Part, work: Work) -> int:
        values = self.shapes.values(part.role, part.module, work)
        if part.role == "dit" and self._settings.cache:  # For both guidance passes.
            copies = 2 * held_copies(self._settings.cache, sum(map(len, part.runs)))
            values += copies * self.shapes.hidden_values(part.module, work)
        return values * part.itemsize
