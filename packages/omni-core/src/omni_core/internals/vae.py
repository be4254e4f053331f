"""Calls the private methods of diffusers' VAEs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class MethodNames(NamedTuple):
    """The names of a VAE's method that encodes, and of its counterpart that decodes."""

    encode: str
    decode: str

    def of(self, decodes: bool) -> str:
        """Returns the name for one direction."""
        return self.decode if decodes else self.encode


SAMPLE_METHODS = MethodNames("_encode", "_decode")
"""The public `encode` and `decode` load an offloaded VAE, slice the batch, and then call these."""
CLIP_METHODS = MethodNames("_encode_clip", "_decode_clip")
"""A VAE that works through a video clip by clip calls these for each clip."""
STITCH_METHOD = "_stitch_tiles"
"""Such a VAE joins a clip's tiles with this."""


def tiled_methods(vae: object) -> list[str]:
    """Returns the names of the methods that a VAE calls only when it cuts a picture into tiles."""
    names = ("tiled_encode", "tiled_decode", "_tiled_encode", "_tiled_decode")
    return [name for name in names if hasattr(vae, name)]


def decode_sample(vae: Any, latents: Tensor) -> Any:
    """Decodes without the public method's offload hook, cast and slicing."""
    return vae._decode(latents)


def decode_clip(vae: Any, latents: Tensor) -> Tensor:
    """Decodes one clip of a video, in the VAE's own tiles."""
    clip: Tensor = vae._decode_clip(latents)
    return clip


def split_tiles(
    vae: Any, length: int, tile: int, least_overlap: int
) -> tuple[list[int], list[int], list[int]]:
    """Returns the starts, lengths and overlaps of a VAE's own tiles along one side, in pixels."""
    starts, lengths, overlaps = vae._split_tiles(length, tile, least_overlap)
    return starts, lengths, overlaps


def stitch_tiles(
    vae: Any,
    tiles: list[list[Tensor]],
    row_overlaps: Sequence[int],
    column_overlaps: Sequence[int],
) -> Tensor:
    """Joins a clip's tiles, given row by row, as the VAE does."""
    clip: Tensor = vae._stitch_tiles(tiles, row_overlaps, column_overlaps)
    return clip


def fade_in(vae: Any, earlier: Tensor, frames: Tensor, overlap: int) -> Tensor:
    """Blends the start of a clip with the end of the one before, as the VAE does."""
    blended: Tensor = vae._blend(earlier, frames, overlap, dim=-3)
    return blended


def keeps_frames_in_layers(vae: object) -> bool:
    """Returns whether a VAE's layers remember frames, so that one call affects the next."""
    return hasattr(vae, "_clear_conv_cache") or hasattr(vae, "_empty_causal_cached")


def forget_frames(vae: object) -> None:
    """Clears the frames that an inner decode leaves in a VAE's layers, as `decode` does."""
    clear = getattr(vae, "_clear_conv_cache", None)
    if clear is not None:
        clear()
