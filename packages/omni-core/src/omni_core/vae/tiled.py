"""Turns tiling on and off for one VAE instance, in the way that its adapter allows."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from omni_core.api import Platform
from omni_core.config.tiling import Tiling
from omni_core.internals.offload import run_offload_hook
from omni_core.internals.torch_modules import unwrapped
from omni_core.internals.vae import SAMPLE_METHODS
from omni_core.mesh.world import Mesh
from omni_core.vae.adapters import StepwiseAdapter, TrainedTilesAdapter, adapter_of
from omni_core.vae.bands import BandKernels
from omni_core.vae.library_tiles import LastResortTiles
from omni_core.vae.method import VaeMemory
from omni_core.vae.router import is_router_method
from omni_core.vae.stepwise import StepwiseTiler

_ATTRIBUTE = "_omni_tiled"
RANKS = "_omni_ranks"
"""The attribute that holds a VAE's `Mesh`, if its pipeline has several ranks."""


class VaeTiling:
    """Holds a VAE's tiling settings, installs what carries them out, and can undo that."""

    def __init__(
        self, vae: Any, tiling: Tiling, platform: Platform, kernels: BandKernels, requested: bool
    ) -> None:
        """`requested` is True if the user asked for this tiling, and False if the plan chose it."""
        self.vae = vae
        self.tiling = tiling
        self.requested = requested
        self.ranks = ranks_of(vae)
        self.calls: Counter[str] = Counter()
        """How many calls ran in each way, by its description."""
        self._adapter = adapter_of(vae)
        self._changed_names = [*SAMPLE_METHODS, "use_tiling", "use_slicing"]
        if isinstance(self._adapter, TrainedTilesAdapter):
            self._changed_names += self._adapter.tiling_attributes
        self.previous = {name: vars(vae)[name] for name in self._changed_names if name in vars(vae)}
        """The instance's attributes as they were before tiling."""
        self._last_resort: LastResortTiles | None = None
        self._stepwise: StepwiseTiler | None = None
        if isinstance(self._adapter, StepwiseAdapter):
            self._stepwise = StepwiseTiler(
                self._adapter, tiling, platform, kernels, self.ranks, self.calls
            )

    def set_room(self, room: VaeMemory | None) -> None:
        """Takes what a plan leaves for the VAE's work. Without one, free memory decides."""
        if self._stepwise is not None:
            self._stepwise.room = room
        if self._last_resort is not None:
            self._last_resort.room = room or VaeMemory(usable=math.inf, reserve=0)

    def install(self) -> None:
        """Changes the instance so that its `encode` and `decode` follow the settings."""
        vae, tiling = self.vae, self.tiling
        vars(vae)[_ATTRIBUTE] = self
        if self._stepwise is not None:
            self._stepwise.install()
        elif isinstance(self._adapter, TrainedTilesAdapter):
            self._adapter.set_up_tiles(tiling, self.requested, self.ranks.vae)
        elif tiling.tiles and not self.requested:
            self._last_resort = LastResortTiles(vae, self.calls)
            self._last_resort.install()
        elif tiling.tiles and hasattr(vae, "use_tiling"):
            vae.enable_tiling()
        slices = tiling.slices or (tiling.tiles and self._uses_library_tiles())
        if slices and hasattr(vae, "use_slicing"):
            vae.use_slicing = True

    def remove(self) -> None:
        """Gives the instance back the methods and settings that it had."""
        if self._last_resort is not None:
            self._last_resort.remove()
        for name in (*self._changed_names, _ATTRIBUTE):
            vars(self.vae).pop(name, None)
        vars(self.vae).update(self.previous)

    def describe(self) -> str:
        """Returns how the calls so far have run, for `explain`."""
        if self.calls:
            return "; ".join(f"{how} ({count}x)" for how, count in self.calls.items())
        if self._stepwise is not None:
            return "no calls yet"
        if not self._uses_library_tiles():
            return "no tiles"
        description = "its own tiles"
        if self.tiling.seamless:
            description += ", blended seamlessly"
        if self.ranks.vae.size > 1:
            description += f", over {self.ranks.vae.size} ranks"
        return description

    def streams(self) -> bool:
        """Returns whether `frames` may replace the VAE's `decode`, as it gives the same video."""
        if not (self.tiling.tiles and self._adapter.streams_frames):
            return False
        inner_decode = self.previous.get(SAMPLE_METHODS.decode)
        if inner_decode is not None and not is_router_method(inner_decode):
            return False
        is_stock = type(self.vae).decode.__module__.startswith("diffusers.")
        return is_stock and "decode" not in vars(self.vae)

    def frames(self, latents: Tensor) -> Iterator[Tensor]:
        """Decodes one video, a few frames at a time."""
        run_offload_hook(self.vae)
        if self._stepwise is not None:
            return self._stepwise.decode_frames(latents)
        assert isinstance(self._adapter, TrainedTilesAdapter)
        return self._adapter.decode_frames(latents)

    def _uses_library_tiles(self) -> bool:
        return self._stepwise is None and getattr(self.vae, "use_tiling", False)


def tiling_of(vae: Any) -> VaeTiling | None:
    """Returns the tiling that is installed on a VAE, or None for any other object."""
    return getattr(unwrapped(vae), "__dict__", {}).get(_ATTRIBUTE)


def ranks_of(vae: object) -> Mesh:
    """Returns the ranks of the VAE's pipeline, which are this process alone unless it has more."""
    return vars(vae).get(RANKS) or Mesh()


def untiled_attribute(vae: object, name: str) -> Any:
    """Returns the value that one of a VAE's tiling attributes had before tiling was installed."""
    tiled = tiling_of(vae)
    return vars(vae)[name] if tiled is None else tiled.previous[name]


def check_tiling(vae: Any, tiling: Tiling, required: bool) -> None:
    """Refuses a tiling that the VAE cannot honour. It needs no weights."""
    adapter_of(vae).check_tiling(tiling, required)
