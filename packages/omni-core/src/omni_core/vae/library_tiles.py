"""Tiles the VAEs that do not declare their steps.

Their only tiles are diffusers' own, which change the picture. So the plan turns those on only for a
call that would otherwise not fit.
"""

import math
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor

from omni_core.internals.vae import tiled_methods
from omni_core.vae.adapters import adapter_of
from omni_core.vae.method import TilingMethod, VaeMemory
from omni_core.vae.notices import report_approximate_tiles
from omni_core.vae.router import PUBLIC_METHODS, first_tensor

_VALUES_PER_PIXEL = 640  # A guess, from the VAEs that declare their steps.
_FRAMES_AT_ONCE = 8  # A video VAE is taken to work on this many at a time.
_USUAL_TILE = 512  # Pixels along each side of diffusers' tiles.


def guess_method(frames: int, pixels: int, itemsize: int, tile_above: float) -> TilingMethod:
    """Estimates how one sample runs, given its frames and the pixels in each.

    It is tiled if it needs more than `tile_above` bytes whole, and tiles would need less.
    """
    bytes_per_pixel = _VALUES_PER_PIXEL * itemsize * min(frames, _FRAMES_AT_ONCE)
    whole_bytes = bytes_per_pixel * pixels
    tiled_bytes = bytes_per_pixel * _USUAL_TILE**2
    if whole_bytes <= max(tile_above, tiled_bytes):
        return TilingMethod(peak_bytes=whole_bytes)
    return TilingMethod(peak_bytes=tiled_bytes, tile=_USUAL_TILE, is_approximate=True)


class LastResortTiles:
    """Wraps a VAE's `encode` and `decode`, and slices or tiles only the calls that do not fit."""

    def __init__(self, vae: Any, calls: Counter[str]) -> None:
        """`calls` receives a description of each call that is sliced or tiled."""
        self.room = VaeMemory(usable=math.inf, reserve=0)
        self._vae = vae
        self._calls = calls
        self._geometry = adapter_of(vae).geometry()
        self._tiled_methods = tiled_methods(vae)
        self._public_methods = [name for name in PUBLIC_METHODS if hasattr(vae, name)]
        names = (*self._public_methods, *self._tiled_methods)
        self._previous = {name: vars(vae)[name] for name in names if name in vars(vae)}
        self._has_tiled = False

    def install(self) -> None:
        """Replaces the instance's public methods, and watches those that cut tiles."""
        for name in self._public_methods:
            vars(self._vae)[name] = partial(self._call, name)
        for name in self._tiled_methods:
            vars(self._vae)[name] = partial(self._call_tiled, name)

    def remove(self) -> None:
        """Gives the instance back the methods that it had."""
        for name in (*self._public_methods, *self._tiled_methods):
            vars(self._vae).pop(name, None)
        vars(self._vae).update(self._previous)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        vae = self._vae
        decodes = name == PUBLIC_METHODS.decode
        x = first_tensor(args, kwargs)
        if x is None or x.ndim not in (4, 5) or getattr(vae, "use_tiling", False):
            return self._previous_method(name)(*args, **kwargs)
        method = self._guess_method(x, decodes)
        is_crowded = len(x) > 1 and method.peak_bytes * len(x) > self.room.usable
        slices = is_crowded and hasattr(vae, "use_slicing")
        if not slices and not method.tile:
            return self._previous_method(name)(*args, **kwargs)

        switches = {
            key: vars(vae)[key] for key in ("use_tiling", "use_slicing") if key in vars(vae)
        }
        # A VAE leaves a picture whole if it is no larger than its own tiles. Where it has methods
        # that only tiles call, those tell which happened.
        self._has_tiled = bool(method.tile) and not self._tiled_methods
        try:
            if slices:
                vae.use_slicing = True
            if method.tile:
                vae.enable_tiling()
            output = self._previous_method(name)(*args, **kwargs)
        finally:
            vars(vae).update(switches)
        self._record(decodes, slices)
        return output

    def _guess_method(self, x: Tensor, decodes: bool) -> TilingMethod:
        frames = x.shape[2] if x.ndim == 5 else 1
        pixels = x.shape[-2] * x.shape[-1]
        if decodes:
            frames = self._geometry.frames(frames)
            pixels *= self._geometry.spatial**2
        can_tile = hasattr(self._vae, "use_tiling")
        tile_above = self.room.usable + self.room.reserve if can_tile else math.inf
        return guess_method(frames, pixels, x.element_size(), tile_above)

    def _call_tiled(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._has_tiled = True
        return self._previous_method(name)(*args, **kwargs)

    def _previous_method(self, name: str) -> Any:
        return self._previous.get(name) or getattr(type(self._vae), name).__get__(self._vae)

    def _record(self, decodes: bool, sliced: bool) -> None:
        how = "decoded" if decodes else "encoded"
        if sliced:
            how += " one by one"
        how += " approximately in its own tiles" if self._has_tiled else " whole"
        self._calls[how] += 1
        if self._has_tiled:
            report_approximate_tiles(self._vae, is_modified=False, for_ranks=False)
