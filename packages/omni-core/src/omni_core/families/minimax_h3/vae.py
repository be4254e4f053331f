"""MiniMax-H3's VAE. It was trained on its own tiles, so their size and places are the model's.

It works clip by clip, so a VAE kernel is always given one tile of one clip.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any

from torch import Tensor

from omni_core.api import InputError, VaeGeometry
from omni_core.config.tiling import Tiling
from omni_core.internals import vae as vae_internals
from omni_core.mesh.outcomes import run_across_ranks
from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.adapters import TrainedTilesAdapter
from omni_core.vae.grid import Blender, Span, latents_of_first_rank
from omni_core.vae.layout import in_latents
from omni_core.vae.router import run_operator
from omni_core.vae.tiled import untiled_attribute

_VALUES_IN_A_BLOCK = 20  # For each token and hidden channel, at a decoder block's peak.
_COPIES_OF_A_CLIP = 4  # As tiles, and while they are stitched.


class MiniMaxH3Adapter(TrainedTilesAdapter):
    """Serves `AutoencoderKLMiniMaxH3`."""

    kernel_methods = vae_internals.CLIP_METHODS
    watches_infinities = True  # The core's hook would also stop the decoder's graph from replaying.
    tiling_attributes = (
        "tile_sample_min_height",
        "tile_sample_min_width",
        "tile_sample_min_overlap_height",
        "tile_sample_min_overlap_width",
        vae_internals.STITCH_METHOD,
        *vae_internals.CLIP_METHODS,
    )

    def geometry(self) -> VaeGeometry:
        return VaeGeometry(
            spatial=self.vae.spatial_compression_ratio, temporal=self.vae.temporal_compression_ratio
        )

    def check_tiling(self, tiling: Tiling, required: bool) -> None:
        name = type(self.vae).__name__
        spatial = self.geometry().spatial
        tile, overlap = in_latents(tiling, spatial)
        default_tile = untiled_attribute(self.vae, "tile_sample_min_height") // spatial
        default_overlap = untiled_attribute(self.vae, "tile_sample_min_overlap_height") // spatial
        if (tile or default_tile) <= (default_overlap if overlap is None else overlap):
            raise InputError(f"{name}'s tiles would be no larger than their overlap. Give both.")
        if overlap == 0:
            raise InputError(f"{name} needs an overlap of at least {spatial} pixels.")

    def set_up_tiles(self, tiling: Tiling, requested: bool, group: RankGroup) -> None:
        vae = self.vae
        spatial = self.geometry().spatial
        tile, overlap = (None if n is None else n * spatial for n in in_latents(tiling, spatial))
        if tiling.tiles and requested:
            vae.enable_tiling(tile, tile, overlap, overlap)
        if tiling.seamless:
            vars(vae)[vae_internals.STITCH_METHOD] = stitch
        if group.size > 1:
            for decodes in (False, True):
                method = partial(_run_clip_on_ranks, group, vae, decodes)
                vars(vae)[vae_internals.CLIP_METHODS.of(decodes)] = method

    def decode_frames(self, latents: Tensor) -> Iterator[Tensor]:
        return decode_frames(self.vae, latents.to(self.vae.post_quant_conv.weight.dtype))

    def tile_latents(self, tiling: Tiling) -> tuple[int, int, int]:
        vae = self.vae
        spatial = self.geometry().spatial
        return (
            vae.tokens_chunk_size + vae.token_overlap,
            (tiling.tile or vae.tile_sample_min_height) // spatial,
            (tiling.tile or vae.tile_sample_min_width) // spatial,
        )

    def working_memory(self, height: int, width: int, itemsize: int) -> int:
        vae = self.vae
        latent_frames = vae.tokens_chunk_size + vae.token_overlap
        tile_area = min(height, vae.tile_sample_min_height) * min(width, vae.tile_sample_min_width)
        tokens = latent_frames * tile_area // vae.spatial_compression_ratio**2
        hidden_size = vae.config.decoder_num_attention_heads * vae.config.decoder_attention_head_dim
        block_values = tokens * hidden_size * _VALUES_IN_A_BLOCK
        clip_values = 3 * latent_frames * vae.temporal_compression_ratio * height * width
        return int((block_values + _COPIES_OF_A_CLIP * clip_values) * itemsize)


def stitch(
    tiles: list[list[Tensor]], row_overlaps: list[int], column_overlaps: list[int]
) -> Tensor:
    """Joins tiles seamlessly, in place of diffusers' stitcher and with the same arguments.

    Diffusers blends each tile with its unblended neighbours, so it jumps where two overlaps cross.
    """
    rows = _overlapping_spans([row[0].shape[-2] for row in tiles], row_overlaps)
    columns = _overlapping_spans([tile.shape[-1] for tile in tiles[0]], column_overlaps)
    blender = Blender(rows, columns)
    picture = tiles[0][0].new_zeros(*tiles[0][0].shape[:-2], *blender.size)
    for row, row_tiles in enumerate(tiles):
        for column, tile in enumerate(row_tiles):
            blender.add(picture, row, column, tile)
    return picture


def decode_frames(vae: Any, latents: Tensor) -> Iterator[Tensor]:
    """Decodes as the stock VAE does, but yields each clip as soon as it is ready.

    Each clip fades in from the end of the one before.
    """
    stride = vae.tokens_chunk_size
    latent_frames = latents.shape[2]
    dropped = vae.config.token_drop
    if not dropped or (latent_frames + dropped) % stride or latent_frames < stride:
        # The last clip would need padding. No pipeline makes such a length, so decode it whole.
        yield vae_internals.decode_sample(vae, latents)
        return
    clip_frames = stride * vae.temporal_compression_ratio
    padding = vae.frame_pre_padding
    tail = None
    for start in range(0, latent_frames + dropped - stride, stride):
        end = start + stride + vae.token_overlap
        clip = vae_internals.decode_clip(vae, latents[:, :, start:end])
        frames = clip[:, :, padding:clip_frames]
        if tail is not None:
            frames = vae_internals.fade_in(vae, tail, frames, vae.frame_overlap)
        yield frames
        tail = clip[:, :, clip_frames + padding : 2 * clip_frames]
    if tail is not None:
        yield tail


def _overlapping_spans(sizes: Sequence[int], overlaps: Sequence[int]) -> list[Span]:
    strides = (size - overlap for size, overlap in zip(sizes, overlaps, strict=False))
    starts = accumulate(strides, initial=0)
    return [(start, start + size) for start, size in zip(starts, sizes, strict=True)]


def _run_clip_on_ranks(group: RankGroup, vae: Any, decodes: bool, x: Tensor) -> Tensor:
    """Encodes or decodes one clip as the stock VAE does, with its tiles dealt to the ranks."""

    def stock(tile: Tensor) -> Any:
        if decodes:
            return vae.decoder(vae.post_quant_conv(tile))
        return vae.quant_conv(vae.encoder(tile))

    if not vae.use_tiling:
        return run_operator(vae, decodes, x, stock)
    if decodes:
        x = latents_of_first_rank(x, group)
    rows, row_overlaps = _tile_slices(vae, decodes, x.shape[-2], "height")
    columns, column_overlaps = _tile_slices(vae, decodes, x.shape[-1], "width")
    tasks = [
        partial(run_operator, vae, decodes, x[..., row, column], stock)
        for row, column in product(rows, columns)
    ]
    tiles = list(run_across_ranks(group, tasks, x.device))
    grid = [tiles[first : first + len(columns)] for first in range(0, len(tiles), len(columns))]
    return vae_internals.stitch_tiles(vae, grid, row_overlaps, column_overlaps)


def _tile_slices(vae: Any, decodes: bool, length: int, side: str) -> tuple[list[slice], list[int]]:
    """Returns the tiles' places along one side of the input, and their overlaps in the output."""
    # Pixels for each value, along a side.
    input_step = vae.spatial_compression_ratio if decodes else 1
    output_step = 1 if decodes else vae.spatial_compression_ratio
    tile = getattr(vae, f"tile_sample_min_{side}")
    least_overlap = getattr(vae, f"tile_sample_min_overlap_{side}")
    starts, sizes, overlaps = vae_internals.split_tiles(
        vae, length * input_step, tile, least_overlap
    )
    slices = [
        slice(start // input_step, start // input_step + size // input_step)
        for start, size in zip(starts, sizes, strict=True)
    ]
    return slices, [overlap // output_step for overlap in overlaps]


VAE_ADAPTERS = {"AutoencoderKLMiniMaxH3": MiniMaxH3Adapter}
