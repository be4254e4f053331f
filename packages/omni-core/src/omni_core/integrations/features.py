"""Checks LoRAs, offload, VAE tiling and step caches together, and installs them on a model."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from omni_core.api import InputError, Notice, Platform
from omni_core.config.keys import warn_once
from omni_core.config.lora import Lora
from omni_core.config.offload import Offload
from omni_core.config.quantization import Quantization
from omni_core.config.settings import Settings
from omni_core.config.tiling import Tiling
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.integrations.step_cache import limits as step_cache_limits
from omni_core.integrations.vae_kernels import FusedBandKernels
from omni_core.internals.torch_modules import unwrapped
from omni_core.mesh.rank_group import RankGroup
from omni_core.mesh.world import Mesh
from omni_core.planning.planner import Plan
from omni_core.vae import tiled
from omni_core.weights.lora import dora
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.lora.library import LoraLibrary, stack_identity
from omni_core.weights.offload import strategies
from omni_core.weights.offload.choice import is_removable, options_for
from omni_core.weights.offload.strategies import Components
from omni_core.weights.offload.structure import role_of
from omni_core.weights.quantized.lora import set_loras
from omni_core.weights.quantized.resident import repack_resident
from omni_core.weights.quantized.selection import ChosenLayer, choose_layers


def check(settings: Settings, pipeline_class: type | None, components: Components) -> None:
    """Refuses a step cache or tiling that this model cannot have, or offload over another's hooks.

    It needs no weights. LoRAs are checked as they are read, and the choice of an offload strategy
    by `OffloadContext`, since that depends on the platform.
    """
    if settings.offload.mode != "none":
        strategies.check_owner(components)
    if settings.cache is not None:
        step_cache_limits.check(settings.cache, pipeline_class, components)
    tiling = settings.vae_tiling
    is_requested = settings.was_argument("vae_tiling")
    if tiling.slices or (tiling.tiles and is_requested):
        vaes = vaes_of(components)
        if not vaes:
            raise InputError("This model has no VAE. Leave `vae_tiling` and its flags out.")
        tiled.check_tiling(vaes[0], tiling, required=is_requested)


def layers_to_quantize(
    quantization: Quantization | None, components: Components
) -> list[ChosenLayer]:
    """Returns the layers of a model in use that the setting covers, if they can be replaced."""
    chosen = choose_layers(quantization, components)
    if not chosen:
        return []
    strategies.check_owner(components, remedy="then give `quantization`")
    for record in strategies.installed_offloads(components):
        is_shared = not set(record.components.values()) <= set(components.values())
        if is_shared or not is_removable(record.strategy):
            raise InputError(
                f"The offload strategy {record.offload.mode!r} cannot let go of these layers. "
                "Give `quantization` before `offload`, or in the same call."
            )
    return chosen


class _LoraStack(NamedTuple):
    """A _LoraStack is some LoRAs, with the edits that they make together."""

    stamp: Hashable
    loras: Sequence[Lora]
    edits: dora.StackEdits
    measured: dict[str, dict[str, LoraEdit]] | None = None
    """The edits as they are fused, once those of any DoRA have been fitted to the weights."""
    omissions: Sequence[str] = ()
    """A sentence for each LoRA that has layers which the model lacks."""


_NO_LORAS = _LoraStack((), (), {}, {})


class FusedLoras:
    """FusedLoras keeps track of the LoRAs that are fused into one model, and switches them."""

    def __init__(
        self,
        components: Components,
        pipeline_class: type | None,
        allow_pickle: bool,
        ranks: Mesh | None = None,
    ) -> None:
        """`ranks` are those that divide the model, all of which must switch together."""
        self._all_ranks = RankGroup() if ranks is None else ranks.control
        self._tensor_ranks = RankGroup() if ranks is None else ranks.tensor
        self.components = components
        self.active: Sequence[Lora] = ()
        self._library = LoraLibrary(components, pipeline_class, allow_pickle=allow_pickle)
        self._fused: _LoraStack | None = _NO_LORAS  # None if what is fused is unknown.
        self._last_read = _NO_LORAS

    def edits(self, loras: Sequence[Lora]) -> dora.StackEdits:
        """Reads and checks LoRAs, and returns their edits by component. It changes no weight."""
        return self._read(loras).edits

    @property
    def notices(self) -> list[Notice]:
        """Says which layers of the fused LoRAs are left out."""
        omissions = (self._fused or _NO_LORAS).omissions
        return [Notice(code="partial_lora", message=message) for message in omissions]

    def switch(self, loras: Sequence[Lora], apply: bool = True) -> None:
        """Replaces the active LoRAs. Without `apply`, they are fused when weights are placed."""
        stack = self._read(loras)
        is_new = stack.measured is None
        if dora.is_pending(stack.edits):
            # Ranks measure together, and a failure may have left them with different stacks.
            is_new = any(self._all_ranks.all_gather_values(is_new))
        if is_new:
            measured = dora.measured(stack.edits, self.components, self._tensor_ranks)
            stack = stack._replace(measured=measured)
        self._fuse(stack, apply)

    @contextmanager
    def trying(self, loras: Sequence[Lora]) -> Iterator[None]:
        """Fuses LoRAs for one request, and puts the earlier ones back if the request fails.

        They stay fused after a success, since the next request often wants the same.
        """
        earlier = self._fused or _NO_LORAS
        try:
            self.switch(loras)
            yield
        except BaseException:
            self._fuse(earlier)
            raise

    def forget(self) -> None:
        """Forgets what is fused, since the model's user may have changed the weights."""
        self._fused = None
        self._last_read = _NO_LORAS

    def _read(self, loras: Sequence[Lora]) -> _LoraStack:
        wanted = stack_identity(loras)
        if self._fused is not None and self._fused.stamp == wanted:
            return self._fused._replace(loras=loras)
        if self._last_read.stamp != wanted:
            omissions: list[str] = []
            edits = self._library.edits(loras, omissions.append)
            self._last_read = _LoraStack(wanted, loras, edits, omissions=omissions)
            for message in omissions:
                warn_once(message)
        return self._last_read._replace(loras=loras)

    def _fuse(self, stack: _LoraStack, apply: bool = True) -> None:
        if self._fused is None or self._fused.stamp != stack.stamp:
            self._fused = None  # Unknown, should this be interrupted.
            set_loras(self.components, stack.measured or {}, apply)
        self._fused = stack
        self.active = stack.loras

    def __reduce__(self) -> Any:
        # It is copied or pickled as None, so a copy of the model keeps its LoRAs fused for good.
        return type(None), ()


def place_weights(
    model: object,
    components: Components,
    offload: Offload,
    platform: Platform,
    has_step_cache: bool,
    ranks: RankGroup | None = None,
    apart_from: Collection[str] = (),
) -> None:
    """Places a model's weights as `offload` says.

    Args:
        ranks: Those that run the same blocks.
        apart_from: The components that are in place for good.
    """
    placed = {name: component for name, component in components.items() if name not in apart_from}
    options = options_for(
        offload,
        placed,
        step_cache=has_step_cache,
        allgather_ranks=1 if ranks is None else ranks.size,
        rank_group=ranks,
    )
    without_step_cache = partial(_without_step_cache, model, components)
    strategies.install(placed, offload, options, platform, without_step_cache)
    repack_resident(placed, platform)


@contextmanager
def _without_step_cache(model: object, components: Components) -> Iterator[None]:
    """Lifts a cache's hooks, which go outside offload's so that a skipped block is not fetched."""
    cache = step_cache.installed(model)
    step_cache.install(model, components, None)
    try:
        yield
    finally:
        step_cache.install(model, components, cache)


def offload_in_force(components: Components) -> str:
    """Returns the name of the offload strategy that is installed, or "none"."""
    records = strategies.installed_offloads(components)
    return records[0].offload.mode if records else "none"


def install_tiling(
    components: Components, settings: Settings, platform: Platform, plan: Plan | None = None
) -> None:
    """Gives the picture VAE the tiling that the settings ask for, and the plan's room to run in."""
    vaes = vaes_of(components)
    if not vaes:
        return
    vae = vaes[0]
    tiling = settings.vae_tiling
    is_requested = settings.was_argument("vae_tiling")
    tiler = tiled.tiling_of(vae)
    if tiler is not None and not is_requested and tiler.tiling == tiling:
        is_requested = tiler.requested  # By an earlier call of `optimize`.
    if tiler is not None and (tiler.tiling != tiling or tiler.requested != is_requested):
        tiler.remove()
        tiler = None
    if tiler is None and (tiling != Tiling() or tiled.ranks_of(vae).vae.size > 1):
        tiler = tiled.VaeTiling(vae, tiling, platform, FusedBandKernels(), is_requested)
        tiler.install()
    if tiler is not None:
        tiler.set_room(plan.vae_room if plan else None)


def describe(obj: object, components: Components, adapters: FusedLoras | None) -> list[str]:
    """Returns the lines with which `explain` shows offload, tiling, LoRAs and the step cache."""
    lines = []
    for name, component in components.items():
        if offload := strategies.describe(component):
            lines.append(f"{name}: {offload}")
        if tiler := tiled.tiling_of(component):
            lines.append(f"{name}: {tiler.describe()}")
    if adapters and adapters.active:
        names = (f"{lora.name or lora.path} at {lora.scale:g}" for lora in adapters.active)
        lines.append(f"LoRA: {', '.join(names)}")
    if cache := step_cache.describe(obj):
        lines.append(f"Step cache {cache}")
    return lines


def vaes_of(components: Components) -> list[Any]:
    """Returns a model's VAEs, with the one for pictures first."""
    names = [name for name, component in components.items() if role_of(name, component) == "vae"]
    names.sort(key=lambda name: name != "vae")
    return [unwrapped(components[name]) for name in names]
