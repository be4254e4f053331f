"""Reads every spelling of VAE tiling and slicing into one `Tiling` value."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from omni_core.config.table import SettingError
from omni_core.config.validation import Form, must_be
from omni_core.config.values import read_mapping, read_switch
from omni_core.options.diffusion import MAX_SIDE

SPELLINGS = ("vae_tiling", "vae_use_tiling", "vae_use_slicing")
_SWITCH_WORDS = {"auto": True, "on": True, "true": True, "off": False, "false": False}
_MAX_DIGITS = 9
_EXAMPLE = '{"tile": 512, "overlap": 32}'


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A Tiling is the resolved setting for how a VAE may split its work."""

    tiles: bool = False
    """Whether pictures may be tiled, and batches sliced, as memory or `tile` demands."""
    tile: int | None = None
    """A tile's side in pixels. None follows the free memory."""
    overlap: int | None = None
    seamless: bool = False
    """Whether omni's blending replaces that of a VAE whose own tiling is part of the model."""
    slices: bool = False
    """Whether batches are always sliced."""

    def compact(self) -> dict[str, object] | bool:
        """Returns it as a value of `vae_tiling`, which leaves out `slices`."""
        blend = "seamless" if self.seamless else None
        form = {"tile": self.tile, "overlap": self.overlap, "blend": blend}
        return {key: value for key, value in form.items() if value is not None} or self.tiles


class _TilingForm(Form):
    tile: int | None = must_be(f"a whole number from 1 to {MAX_SIDE}", ge=1, le=MAX_SIDE)
    overlap: int | None = must_be(f"a whole number from 0 to {MAX_SIDE}", ge=0, le=MAX_SIDE)
    blend: Literal["model", "seamless"] = "model"


def parse_tiling(values: Mapping[str, object], below: Tiling) -> Tiling:
    """Returns the tiling that any of `SPELLINGS` ask for. The rest stays as it is in `below`."""
    tiling = below
    if "vae_use_tiling" in values:
        tiling = Tiling(tiles=read_switch("vae_use_tiling", values["vae_use_tiling"]))
    if "vae_tiling" in values:
        tiling = _parse(values["vae_tiling"])
        if values.get("vae_use_tiling", tiling.tiles) != tiling.tiles:
            problem = "`vae_tiling` and `vae_use_tiling` disagree. Give only one of them."
            raise SettingError(problem, "vae_use_tiling")
    slices = read_switch("vae_use_slicing", values.get("vae_use_slicing", below.slices))
    return replace(tiling, slices=slices)


def _parse(value: object) -> Tiling:
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_DIGITS:
        value = int(value)
    elif isinstance(value, str):
        value = _SWITCH_WORDS.get(value.lower(), value)
    if isinstance(value, bool):
        return Tiling(tiles=value)
    if isinstance(value, int):
        value = {"tile": value}
    form = _TilingForm.parse(
        read_mapping("vae_tiling", value, None, _EXAMPLE), "key in `vae_tiling`:"
    )
    if form.tile and form.overlap and form.overlap >= form.tile:
        problem = f"An overlap of {form.overlap} fills a tile of {form.tile}. Make it smaller."
        raise SettingError(problem, "overlap")
    is_seamless = form.blend == "seamless"
    return Tiling(tiles=True, tile=form.tile, overlap=form.overlap, seamless=is_seamless)
