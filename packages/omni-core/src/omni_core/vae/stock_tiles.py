"""VAEs that do not declare their steps. Their only tiles are diffusers' own, which change the
picture, so the plan turns those on only for a call that would otherwise not fit."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from omni_core.api import VaeGeometry
from omni_core.vae.method import Method, Room

_VALUES_A_PIXEL = 640  # A guess, from the VAEs that declare their steps.
_FRAMES_AT_ONCE = 8
_USUAL_TILE = 512
_TILED_METHODS = ("tiled_encode", "tiled_decode", "_tiled_encode", "_tiled_decode")


def guess_geometry(vae: Any) -> VaeGeometry:
    config = getattr(vae, "config", None)

    def ratio(name: str, otherwise: int) -> int:
        values = (vars(vae).get(name), getattr(config, name, None), otherwise)
        return next(value for value in values if isinstance(value, int))

    channels = getattr(config, "block_out_channels", None)
    levels = len(channels) if isinstance(channels, list | tuple) else 4
    return VaeGeometry(
        spatial=ratio("spatial_compression_ratio", 2 ** (levels - 1)),
        temporal=ratio("temporal_compression_ratio", 1),
    )


def guess_method(frames: int, pixels: int, itemsize: int, most_bytes: float) -> Method:
    """For one sample, whose frames have that many pixels. It is tiled if it needs more than
    `most_bytes` whole, and tiles would need less."""
    bytes_a_pixel = _VALUES_A_PIXEL * itemsize * min(frames, _FRAMES_AT_ONCE)
    whole, tiled = bytes_a_pixel * pixels, bytes_a_pixel * _USUAL_TILE**2
    if whole <= max(most_bytes, tiled):
        return Method(peak_bytes=whole)
    return Method(peak_bytes=tiled, tile=_USUAL_TILE, is_approximate=True)


class LastResortTiles:
    """Stands before one VAE instance's `encode` and `decode`, and decides for each call."""

    def __init__(self, vae: Any, record: Callable[[bool, bool, bool], None]) -> None:
        """`record` is told whether a call decoded, was sliced, and was tiled."""
        self.room = Room(usable=math.inf, reserve=0)
        self._vae, self._record, self._geometry = vae, record, guess_geometry(vae)
        self._tiled_methods = [name for name in _TILED_METHODS if hasattr(vae, name)]
        self._entries = [name for name in ("encode", "decode") if hasattr(vae, name)]
        names = (*self._entries, *self._tiled_methods)
        self._before = {name: vars(vae)[name] for name in names if name in vars(vae)}
        self._has_tiled = False

    def install(self) -> None:
        for name in self._entries:
            vars(self._vae)[name] = partial(self._call, name)
        for name in self._tiled_methods:
            vars(self._vae)[name] = partial(self._call_tiled, name)

    def remove(self) -> None:
        for name in (*self._entries, *self._tiled_methods):
            vars(self._vae).pop(name, None)
        vars(self._vae).update(self._before)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        vae, decodes = self._vae, name == "decode"
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if x is None or x.ndim not in (4, 5) or getattr(vae, "use_tiling", False):
            return self._stock(name)(*args, **kwargs)
        frames, pixels = x.shape[2] if x.ndim == 5 else 1, x.shape[-2] * x.shape[-1]
        if decodes:
            frames, pixels = self._geometry.frames(frames), pixels * self._geometry.spatial**2
        most_bytes = (
            self.room.usable + self.room.reserve if hasattr(vae, "use_tiling") else math.inf
        )
        method = guess_method(frames, pixels, x.element_size(), most_bytes)
        is_crowded = len(x) > 1 and method.peak_bytes * len(x) > self.room.usable
        slices = is_crowded and hasattr(vae, "use_slicing")
        if not slices and not method.tile:
            return self._stock(name)(*args, **kwargs)

        switches = {
            key: vars(vae)[key] for key in ("use_tiling", "use_slicing") if key in vars(vae)
        }
        # A VAE leaves a picture whole if it is no larger than its own tiles.
        self._has_tiled = bool(method.tile) and not self._tiled_methods
        try:
            if slices:
                vae.use_slicing = True
            if method.tile:
                vae.enable_tiling()
            output = self._stock(name)(*args, **kwargs)
        finally:
            vars(vae).update(switches)
        self._record(decodes, slices, self._has_tiled)
        return output

    def _call_tiled(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._has_tiled = True
        return self._stock(name)(*args, **kwargs)

    def _stock(self, name: str) -> Any:
        return self._before.get(name) or getattr(type(self._vae), name).__get__(self._vae)
