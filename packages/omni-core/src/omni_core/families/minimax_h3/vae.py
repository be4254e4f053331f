"""MiniMax-H3's VAE. It was trained on its own tiles, so their size and places are the model's."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any

from torch import Tensor

from omni_core.mesh.outcomes import dealt
from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.grid import Blender, Span, first_ranks


def stitch(tiles: list[list[Tensor]], heights: list[int], widths: list[int]) -> Tensor:
    """The stock stitcher blends each tile with its unblended neighbours, so it jumps where two
    overlaps cross. This one takes the same arguments: the tiles, and their overlaps."""
    rows = _line([row[0].shape[-2] for row in tiles], heights)
    blender = Blender(rows, _line([tile.shape[-1] for tile in tiles[0]], widths))
    picture = tiles[0][0].new_zeros(*tiles[0][0].shape[:-2], *blender.size)
    for row, line in enumerate(tiles):
        for column, tile in enumerate(line):
            blender.add(picture, row, column, tile)
    return picture


def _line(sizes: Sequence[int], overlaps: Sequence[int]) -> list[Span]:
    strides = (size - overlap for size, overlap in zip(sizes, overlaps, strict=False))
    starts = accumulate(strides, initial=0)
    return [(start, start + size) for start, size in zip(starts, sizes, strict=True)]


def clip_over(team: RankGroup, vae: Any, decodes: bool, x: Tensor) -> Any:
    """The stock `_decode_clip` or `_encode_clip`, with the tiles dealt to the ranks."""
    first, second = (vae.post_quant_conv, vae.decoder) if decodes else (vae.encoder, vae.quant_conv)
    if not vae.use_tiling:
        return second(first(x))
    x, ratio = first_ranks(x, team) if decodes else x, vae.spatial_compression_ratio
    read, written = (ratio, 1) if decodes else (1, ratio)  # Pixels to each of their values.
    lines, overlaps = [], []
    for length, side in zip(x.shape[-2:], ("height", "width"), strict=True):
        sizes = (getattr(vae, f"tile_sample_min_{kind}{side}") for kind in ("", "overlap_"))
        starts, lengths, shared = vae._split_tiles(length * read, *sizes)
        own = zip(starts, lengths, strict=True)
        lines.append([slice(start // read, start // read + size // read) for start, size in own])
        overlaps.append([overlap // written for overlap in shared])

    def make(rows: slice, columns: slice) -> Any:
        return second(first(x[..., rows, columns]))

    tiles = list(dealt(team, [partial(make, *place) for place in product(*lines)], x.device))
    width = len(lines[1])
    return vae._stitch_tiles([tiles[n : n + width] for n in range(0, len(tiles), width)], *overlaps)


def decode_frames(vae: Any, latents: Tensor) -> Iterator[Tensor]:
    """The stock decode, a clip at a time. Each clip fades in from the end of the one before."""
    stride, count = vae.tokens_chunk_size, latents.shape[2]
    length, lead = stride * vae.temporal_compression_ratio, vae.frame_pre_padding
    if not vae.config.token_drop or (count + vae.config.token_drop) % stride or count < stride:
        yield vae._decode(latents)  # No pipeline makes such a length.
        return
    tail = None
    for start in range(0, count + vae.config.token_drop - stride, stride):
        clip = vae._decode_clip(latents[:, :, start : start + stride + vae.token_overlap])
        frames = clip[:, :, lead:length]
        yield frames if tail is None else vae._blend(tail, frames, vae.frame_overlap, dim=-3)
        tail = clip[:, :, length + lead : 2 * length]
    if tail is not None:
        yield tail


def working_memory(vae: Any, height: int, width: int, itemsize: int) -> int:
    """Bytes for one sample of that many pixels: a clip's tiles, their stitching, and a block."""
    tokens = vae.tokens_chunk_size + vae.token_overlap
    tile = min(height, vae.tile_sample_min_height) * min(width, vae.tile_sample_min_width)
    wide = vae.config.decoder_num_attention_heads * vae.config.decoder_attention_head_dim
    block = tokens * tile // vae.spatial_compression_ratio**2 * wide * 20
    clip = 3 * tokens * vae.temporal_compression_ratio * height * width
    return int((block + 4 * clip) * itemsize)


VAE_ADAPTERS: dict[str, object] = {}
