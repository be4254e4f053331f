"""Picks the fastest offload and tiling whose expected peak fits in the available memory."""

import math
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import nn

from omni_core.api import ComponentSize, InputError, MemoryEstimate, Platform
from omni_core.config.cache import cached_tensor_count
from omni_core.config.offload import Offload
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.config.values import format_bytes
from omni_core.internals.torch_modules import unwrapped
from omni_core.planning import vae_memory
from omni_core.planning.margin import margin
from omni_core.planning.offload_options import LAYER_OFFLOAD, OffloadCandidates, WeightMemory
from omni_core.planning.work import PipelineShapes, RequestSize
from omni_core.vae.method import TilingMethod, VaeMemory
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.choice import OffloadContext, check_name
from omni_core.weights.offload.group import has_device_memory
from omni_core.weights.offload.structure import parameter_bytes
from omni_core.weights.quantized.layers import QuantizedLayer

_OVERHEAD_BYTES = 96 * 2**20  # Code and scratch that libraries take on first use.
_USABLE_SHARE = 0.9  # Optional uses of memory stop at this share, since the figures are estimates.
_SMALLEST_GOOD_TILE = 256  # Smaller tiles cost more time than offload does.
_TILE_FLOORS = (512, _SMALLEST_GOOD_TILE, 0)  # Every offload is tried at one before the next.
_GUIDANCE_PASSES = 2


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A Plan says how one request is run within the memory that there is."""

    offload: Offload
    work: RequestSize
    peak_bytes: int
    """Bytes on the device, beyond what the process holds before it loads the model."""
    weight_peak: int | None
    """The most bytes of weights on the device at once. None if the strategy gives no estimate."""
    available: float
    vae_room: VaeMemory
    vae_method: TilingMethod
    """How each sample is decoded."""

    @property
    def tile(self) -> int | None:
        """In pixels: the side of a tile, or the height of a band. None if the VAE runs whole."""
        return self.vae_method.tile

    @property
    def fits(self) -> bool:
        """Whether the expected peak is within the available memory."""
        return self.peak_bytes <= self.available

    def describe_weights(self) -> str:
        """Returns the offload strategy's estimate, as `omni plan` shows it."""
        if self.weight_peak is None:
            return f"unknown, since the strategy {self.offload.mode!r} gives no estimate"
        return f"at most {format_bytes(self.weight_peak)} of weights at once"


class Planner:
    """A Planner makes the plans for one model, whose components may be on the meta device.

    Its figures are for the rank that needs the most, so that all ranks make the same plan.
    """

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
        captured: Collection[str] = (),
        parallel: Parallel | None = None,
    ) -> None:
        """Refuses the settings' offload strategy if it is unknown, or cannot serve this model.

        Args:
            declared: The offload strategies that the pipeline says it supports.
            fixed: Other bytes that stay on the device.
            copied: The components whose weights cannot be used where the file maps them.
            captured: The components that are replayed as graphs, unless they are offloaded.
        """
        self._parallel = parallel or Parallel()
        context = OffloadContext(
            components=components,
            platform=platform,
            declared=declared,
            lora=bool(settings.lora),
            step_cache=bool(settings.cache),
            parallel=self._parallel,
        )
        check_name(settings, platform)
        context.check(settings.offload)

        self.shapes = PipelineShapes(pipeline_class, components)
        self.available = available
        self._is_accelerator = has_device_memory(platform)
        self.target = available - margin(available, self._is_accelerator)
        """What plans keep within if any can. Only a peak above `available` is refused."""
        self._captured = captured if self._is_accelerator else ()
        self._components = components
        self._settings = settings
        self._platform = platform
        self._fixed_bytes = fixed + _OVERHEAD_BYTES
        self._candidates = OffloadCandidates(
            context, copied=components if self._is_accelerator else copied
        )
        self._only_offload = None if settings.offload.mode == "auto" else settings.offload
        self._itemsizes = {name: _itemsize(components[name]) for name in self._candidates.sizes}
        self.on_demand_bytes = sum(map(on_demand.bytes_of, set(components.values())))
        """The bytes of the weights that stay on the host under every offload."""
        self.weight_bytes = fixed
        """The bytes of all the weights that one rank has, on the device or not."""
        for name, sizes in self._candidates.sizes.items():
            by_rank = [sum(size.block_bytes) for size in sizes]
            outside_blocks = parameter_bytes(components[name]) - sum(by_rank)
            self.weight_bytes += outside_blocks + max(by_rank)
            self.weight_bytes -= self._candidates.bytes_on_other_ranks(name)

    def for_request(self, options: Mapping[str, Any], n: int, current: Plan | None = None) -> Plan:
        """Returns the plan for `n` samples, batched as far as there is room, or refuses them.

        It keeps the current plan's offload for as long as that is acceptable.
        """
        work = self.shapes.work(options)
        plan = None if current is None else self.estimate(current.offload, work)
        if plan is None or not self._is_good(plan):
            plan = self.choose(work)
        if not plan.fits:
            raise self._refusal(plan)
        for batch in range(min(n, self.shapes.best_batch(work)), 1, -1):
            batched = self.estimate(plan.offload, replace(work, batch=batch))
            if self._has_room_for(batched, instead_of=plan):
                return batched
        return plan

    def for_any_request(self) -> Plan:
        """Returns the plan for the pipeline's default size, or failing that for the smallest."""
        plan = self.choose(self.shapes.work({}))
        if not plan.fits:
            plan = self.estimate(plan.offload, RequestSize(width=1, height=1))
        if not plan.fits:
            raise self._refusal(plan)
        return plan

    def note_installed(self, offload: Offload) -> None:
        """Keeps the offload that was just installed in all later plans, if it cannot be removed."""
        if self._candidates.is_permanent(offload):
            self._only_offload = offload

    def keep_within(self, share: float) -> None:
        """Has later plans keep within a share of the memory, which needs no margin of its own."""
        self.target = min(self.target, share)

    def step_down(self, room: float) -> None:
        """Has later plans keep a margin below `room`, which is as much as there proved to be."""
        self.keep_within(room - margin(room, self._is_accelerator))

    def has_thriftier(self, plan: Plan) -> bool:
        """Returns whether another plan would do the same work in less memory."""
        return self._choose_within(0, replace(plan.work, batch=1)).peak_bytes < plan.peak_bytes

    def memory_estimate(self, work: RequestSize) -> MemoryEstimate:
        """Returns what the thriftiest and the fastest plans take, for sharing a device."""
        thriftiest = self._choose_within(0, work)
        fastest = self._choose_within(math.inf, work)
        weight_bytes = thriftiest.weight_peak or 0
        return MemoryEstimate(
            weight_bytes=weight_bytes,
            working_bytes=thriftiest.peak_bytes - weight_bytes,
            preferred_bytes=self._settings.max_memory or fastest.peak_bytes,
            useful_bytes=self._settings.max_memory or math.inf,  # A request may be of any size.
            remedy="set `offload: auto`, quantize it, or ask for a smaller size",
        )

    def choose(self, work: RequestSize) -> Plan:
        """Returns the fastest plan that keeps within the target, or else the thriftiest.

        The margin is spent sooner than approximate the result, and such tiles come last.
        """
        offloads = [self._only_offload] if self._only_offload else self._candidates.automatic
        estimate = cache(partial(self.estimate, work=work))
        for may_approximate in (False, True):
            for smallest_tile, offload in product(_TILE_FLOORS, offloads):
                plan = estimate(offload)
                has_margin = plan.peak_bytes <= self.target
                if has_margin and self._is_acceptable(plan, smallest_tile, may_approximate):
                    return self._with_resident_layers(plan)
            thriftiest_first = sorted(map(estimate, offloads), key=lambda plan: plan.peak_bytes)
            for plan in thriftiest_first:
                if self._is_acceptable(plan, 0, may_approximate):
                    return plan
        return thriftiest_first[0]

    def estimate(self, offload: Offload, work: RequestSize) -> Plan:
        """Returns the plan that runs this work under this offload, whether or not it fits."""
        memory = self._candidates.memory(offload)
        if memory is not None:
            return self._plan(offload, work, memory)
        # The strategy cannot say what it takes. To be safe, assume that all weights are on the
        # device. If they cannot be, it must be keeping them elsewhere, so do not refuse for them.
        all_resident = self._candidates.memory(Offload())
        assert all_resident is not None
        plan = self._plan(offload, work, all_resident)
        if not plan.fits:
            plan = self._plan(offload, work, WeightMemory(0, {}))
        return replace(plan, weight_peak=None)

    def _choose_within(self, target: float, work: RequestSize) -> Plan:
        other = copy(self)
        other.target = target
        return other.choose(work)

    def _plan(self, offload: Offload, work: RequestSize, memory: WeightMemory) -> Plan:
        held = self._fixed_bytes + memory.resident_bytes + self._graph_bytes(work, memory)
        peak = self._fixed_bytes
        room = VaeMemory(usable=math.inf, reserve=0)
        method = TilingMethod(peak_bytes=0)
        # The VAE comes last, since it may as well use whatever the others need.
        for name in sorted(self._candidates.sizes, key=self._is_decoder):
            used = held + memory.running_bytes.get(name, 0)
            if self._is_decoder(name):
                room, method, used = self._decode(work, used, peak, self._itemsizes[name])
            else:
                used += self._activation_bytes(name, work)
            peak = max(peak, used)
        return Plan(
            offload=offload,
            work=work,
            peak_bytes=peak,
            weight_peak=memory.peak_bytes,
            available=self.available,
            vae_room=room,
            vae_method=method,
        )

    def _is_decoder(self, name: str) -> bool:
        return unwrapped(self._components[name]) is self.shapes.vae

    def _graph_bytes(self, work: RequestSize, memory: WeightMemory) -> int:
        """Returns the activations that each model's graphs keep in their pool between calls."""
        total = 0
        for name in self._candidates.sizes:
            if name not in self._captured or memory.running_bytes.get(name):
                continue
            if self._is_decoder(name):
                unlimited = VaeMemory(usable=math.inf, reserve=0)
                total += self._decode_method(work, unlimited, self._itemsizes[name]).peak_bytes
            else:
                total += self._activation_bytes(name, work)
        return total

    def _decode_method(self, work: RequestSize, room: VaeMemory, itemsize: int) -> TilingMethod:
        return vae_memory.decode_method(
            self.shapes, self._settings, work, room, self._platform, self._parallel.vae, itemsize
        )

    def _decode(
        self, work: RequestSize, used: int, earlier_peak: int, itemsize: int
    ) -> tuple[VaeMemory, TilingMethod, int]:
        """Returns the VAE's room beside `used` bytes, how it decodes in that, and the peak then."""
        shapes, settings = self.shapes, self._settings
        used += vae_memory.output_bytes(shapes, settings, work)
        limit = min(_USABLE_SHARE * self.available, max(self.target, earlier_peak))
        reserve = math.inf if math.isinf(self.available) else self.available - limit
        room = VaeMemory(usable=limit - used, reserve=reserve)
        method = self._decode_method(work, room, itemsize)
        samples = vae_memory.decoded_at_once(shapes, settings, work, room, method)
        return room, method, used + samples * method.peak_bytes

    def _activation_bytes(self, name: str, work: RequestSize) -> int:
        component = self._components[name]
        sizes = self._candidates.sizes[name]
        values = self.shapes.values(sizes[0].role, component, work)
        if sizes[0].role == "dit" and self._settings.cache:
            copies = _GUIDANCE_PASSES * cached_tensor_count(
                self._settings.cache, _block_count(sizes)
            )
            values += copies * self.shapes.hidden_values(component, work)
        return values * self._itemsizes[name]

    def _is_good(self, plan: Plan) -> bool:
        """Returns whether a plan is worth keeping, since another would mean moving weights."""
        has_margin = plan.peak_bytes <= self.target
        return has_margin and self._is_acceptable(plan, _SMALLEST_GOOD_TILE, may_approximate=False)

    def _is_acceptable(self, plan: Plan, smallest_tile: int, may_approximate: bool) -> bool:
        """Returns whether a plan fits, without worse VAE tiles than these."""
        method = plan.vae_method
        if method.tile is None or method.bands is not None:
            return plan.fits
        if vae_memory.tiles_are_chosen(self.shapes, self._settings):
            return plan.fits  # The user or the model has settled the tiles, whatever the memory.
        is_allowed = may_approximate or not method.is_approximate
        return plan.fits and is_allowed and method.tile >= smallest_tile

    def _has_room_for(self, plan: Plan, instead_of: Plan) -> bool:
        """Returns whether a faster plan leaves a margin, and does not change the VAE's tiles."""
        limit = min(_USABLE_SHARE * self.available, self.target)
        return plan.peak_bytes <= limit and plan.tile == instead_of.tile

    def _with_resident_layers(self, plan: Plan) -> Plan:
        """Fills the spare memory of an automatic layer offload with the denoiser's first blocks."""
        if self._only_offload is not None or plan.offload != LAYER_OFFLOAD:
            return plan
        denoisers = [sizes for sizes in self._candidates.sizes.values() if sizes[0].role == "dit"]
        for _ in range(min(map(_block_count, denoisers), default=0)):
            offload = replace(plan.offload, resident_layers=plan.offload.resident_layers + 1)
            if not self._candidates.is_usable(offload):
                break
            fuller = self.estimate(offload, plan.work)
            if not self._has_room_for(fuller, instead_of=plan):
                break
            plan = fuller
        return plan

    def _refusal(self, plan: Plan) -> InputError:
        try_auto = "" if self._settings.offload.mode == "auto" else "--offload auto, "
        size = plan.work if plan.work.width > 1 else "any size"
        limit = "--max-memory allows" if self._settings.max_memory else "there are"
        needed = format_bytes(plan.peak_bytes, exactly=True)
        available = format_bytes(int(plan.available), exactly=True)
        return InputError(
            f"At {size} this model needs {needed} with offload {plan.offload.mode!r}, and "
            f"{limit} {available}. "
            f"Try {try_auto}a smaller size or dtype, or more memory (--max-memory overrides the "
            "free memory)."
        )


def _block_count(sizes_by_rank: list[ComponentSize]) -> int:
    return sum(len(size.block_bytes) for size in sizes_by_rank)


def _itemsize(component: nn.Module) -> int:
    """Returns the bytes of one value in the dtype of the component's largest weight."""
    for layer in component.modules():
        if isinstance(layer, QuantizedLayer):  # Its tensors say nothing about its activations.
            return layer.weight.itemsize
    return max(component.parameters(), key=torch.numel, default=torch.empty(0)).itemsize
