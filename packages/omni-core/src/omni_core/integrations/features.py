"""Adapters, offload, tiling and step caches: checked together, and installed in a fixed order."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from omni_core.api import InputError, Platform
from omni_core.config.lora import Lora
from omni_core.config.offload import Offload
from omni_core.config.settings import Settings
from omni_core.config.tiling import Tiling
from omni_core.integrations.fusions.band_kernels import FusedBandKernels
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.mesh.rank_group import RankGroup
from omni_core.planning.planner import Plan
from omni_core.vae import tiled
from omni_core.weights.lora.edit import Edit
from omni_core.weights.lora.library import Library, stamp
from omni_core.weights.offload import strategies, structure
from omni_core.weights.offload.edits import set_edits
from omni_core.weights.offload.gathered import Gathered
from omni_core.weights.offload.resident import Resident

Components = Mapping[str, nn.Module]
_STRATEGIES = {"module": strategies.ModuleOffload, "layer": strategies.LayerOffload}


def check(
    settings: Settings, pipeline_class: type | None, parts: Components, declared: Collection[str]
) -> None:
    """Needs no weights. Adapters are checked as they are read."""
    if settings.offload.mode != "none":
        strategies.check_owner(parts)
    if settings.offload.mode != "auto":
        structure.check(settings.offload, parts, declared)
    if settings.cache is not None:
        step_cache.check(settings.cache, pipeline_class, parts)
    vaes, wanted = vaes_of(parts), settings.vae_tiling
    if wanted.slices or (wanted.tiles and settings.was_argument("vae_tiling")):
        if not vaes:
            raise InputError("This model has no VAE. Leave `vae_tiling` and its flags out.")
        tiled.check(vaes[0], wanted, required=settings.was_argument("vae_tiling"))


class _Stack(NamedTuple):
    stamp: Hashable
    loras: Sequence[Lora]
    edits: dict[str, dict[str, Edit]]


_NONE = _Stack((), (), {})


class Adapters:
    """The LoRAs that are fused into one model."""

    def __init__(self, parts: Components, pipeline_class: type | None, allow_pickle: bool) -> None:
        self.parts = parts
        self.active: Sequence[Lora] = ()
        self._library = Library(parts, pipeline_class, allow_pickle=allow_pickle)
        self._fused: _Stack | None = _NONE
        self._latest = _NONE

    def edits(self, loras: Sequence[Lora]) -> dict[str, dict[str, Edit]]:
        """Reads and checks them, and changes nothing."""
        return self._read(loras).edits

    def switch(self, loras: Sequence[Lora], apply: bool = True) -> None:
        self._fuse(self._read(loras), apply)

    @contextmanager
    def trying(self, loras: Sequence[Lora]) -> Iterator[None]:
        """They stay fused after a success, since the next request often wants the same."""
        earlier = self._fused or _NONE
        try:
            self.switch(loras)
            yield
        except BaseException:
            self._fuse(earlier)
            raise

    def forget(self) -> None:
        """For a model that its user may have changed."""
        self._fused, self._latest = None, _NONE

    def _read(self, loras: Sequence[Lora]) -> _Stack:
        key = stamp(loras)
        known = (own for own in (self._fused, self._latest) if own and own.stamp == key)
        stack = next(known, None) or _Stack(key, loras, self._library.edits(loras))
        self._latest = stack._replace(loras=loras)
        return self._latest

    def _fuse(self, stack: _Stack, apply: bool = True) -> None:
        if self._fused is None or self._fused.stamp != stack.stamp:
            self._fused = None  # Unknown, should this be interrupted.
            set_edits(self.parts, stack.edits, apply)
        self._fused, self.active = stack, stack.loras

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the model has the fused weights, and no more.


def place(
    obj: object,
    parts: Components,
    offload: Offload,
    platform: Platform,
    cached: bool,
    team: RankGroup | None = None,
) -> None:
    """A cache's hooks go outside offload's, so that a skipped block is not fetched."""
    cache = step_cache.installed(obj)
    step_cache.install(obj, parts, None)
    try:
        if offload.mode == "none":
            strategies.uninstall(parts)
            Resident().install(parts, platform)
        else:
            # Caches read the first block's weights to decide whether to skip the others.
            _STRATEGIES[offload.mode](offload, int(cached), team or RankGroup()).install(
                parts, platform
            )
    finally:
        step_cache.install(obj, parts, cache)


def tile(
    parts: Components, settings: Settings, platform: Platform, plan: Plan | None = None
) -> None:
    for vae in vaes_of(parts)[:1]:
        tiling, requested = settings.vae_tiling, settings.was_argument("vae_tiling")
        current = tiled.tiled_of(vae)
        if current is not None and not requested and current.tiling == tiling:
            requested = current.requested  # By an earlier call of `optimize`.
        if current is not None and (current.tiling, current.requested) != (tiling, requested):
            current.remove()
            current = None
        if current is None and (tiling != Tiling() or tiled.ranks_of(vae).vae.size > 1):
            current = tiled.Tiled(vae, tiling, platform, FusedBandKernels(), requested)
            current.install()
        if current is not None:
            current.set_room(plan.vae_room if plan else None)


def describe(obj: object, parts: Components, adapters: Adapters | None) -> list[str]:
    lines = []
    for name, part in parts.items():
        strategy = strategies.strategy_of(part)
        if strategy and (groups := [g for g in strategy.groups.get(part, ()) if g.weights]):
            blocks = f" of {len(groups)} blocks" if strategy.offload.mode == "layer" else ""
            if isinstance(groups[0], Gathered):
                blocks += f", gathered from {strategy.team.size} ranks"
            loads = sum(group.loads for group in groups)
            lines.append(f"{name}: {strategy.offload.mode} offload{blocks}, {loads} loads")
        if own := tiled.tiled_of(part):
            lines.append(f"{name}: {own.describe()}")
    if adapters and adapters.active:
        names = (f"{lora.name or lora.path} at {lora.scale:g}" for lora in adapters.active)
        lines.append(f"LoRA: {', '.join(names)}")
    if cache := step_cache.describe(obj):
        lines.append(f"Step cache {cache}")
    return lines


def vaes_of(parts: Components) -> list[Any]:
    """The one for pictures comes first."""
    names = [name for name, part in parts.items() if structure.role_of(name, part) == "vae"]
    return [structure.unwrapped(parts[name]) for name in sorted(names, key="vae".__ne__)]
