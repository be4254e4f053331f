"""Every spelling of VAE tiling and slicing, as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from omni_core.config.values import switch, table
from omni_core.options.checks import MAX_SIDE, whole_number
from omni_core.plugin.errors import InputError, unknown

SPELLINGS = ("vae_tiling", "vae_use_tiling", "vae_use_slicing")
_BLENDS = ("model", "seamless")
_WORDS = {"auto": True, "on": True, "true": True, "off": False, "false": False}


@dataclass(frozen=True, kw_only=True)
class Tiling:
    tiles: bool = False
    """Whether pictures may be tiled, and batches sliced, as memory or `tile` demands."""
    tile: int | None = None
    overlap: int | None = None
    seamless: bool = False
    """For a VAE whose own tiling is part of the model."""
    slices: bool = False
    """Whether batches are always sliced."""

    def compact(self) -> dict[str, object] | bool:
        blend = "seamless" if self.seamless else None
        form = {"tile": self.tile, "overlap": self.overlap, "blend": blend}
        return {key: value for key, value in form.items() if value is not None} or self.tiles


def parse_tiling(given: Mapping[str, object], earlier: Tiling) -> Tiling | None:
    """`given` holds any of `SPELLINGS`. What it does not mention stays as it was."""
    if not given:
        return None
    tiling = earlier
    if "vae_use_tiling" in given:
        tiling = Tiling(tiles=switch("vae_use_tiling", given["vae_use_tiling"]))
    if "vae_tiling" in given:
        tiling = _parse(given["vae_tiling"])
        if given.get("vae_use_tiling", tiling.tiles) != tiling.tiles:
            raise InputError("`vae_tiling` and `vae_use_tiling` disagree. Give only one of them.")
    slices = switch("vae_use_slicing", given.get("vae_use_slicing", earlier.slices))
    return replace(tiling, slices=slices)


def _parse(value: object) -> Tiling:
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        value = {"tile": int(value)}
    elif type(value) is int:
        value = {"tile": value}
    elif isinstance(value, str):
        value = _WORDS.get(value.lower(), value)
    if isinstance(value, bool):
        return Tiling(tiles=value)
    form = table("vae_tiling", value, ("tile", "overlap", "blend"), '{"tile": 512, "overlap": 32}')
    tile, overlap = (
        None if form.get(name) is None else whole_number(name, form[name], low, MAX_SIDE)
        for name, low in (("tile", 1), ("overlap", 0))
    )
    if tile and overlap and overlap >= tile:
        raise InputError(f"An overlap of {overlap} fills a tile of {tile}. Make it smaller.")
    if (blend := form.get("blend", "model")) not in _BLENDS:
        raise unknown("blend", blend, _BLENDS)
    return Tiling(tiles=True, tile=tile, overlap=overlap, seamless=blend == "seamless")
