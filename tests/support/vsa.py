"""Video sparse attention with a dense mask in float64, which shares no code with omni's."""

import itertools
import math
from functools import partial

import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb

from omni_core.families.minimax_h3 import seeded

CLIP = {"width": 160, "height": 160, "num_frames": 22}
GRID = (7, 5, 5)
"""The video tokens of `CLIP`. They make eight tiles, of which seven are clipped."""


def tiles_of(segments, grid, box=(4, 4, 4)):
    """Returns the rows of each prefix tile, and those of each video tile."""
    prefix, start, size = [], 0, math.prod(box)
    for length in segments:
        rows = list(range(start, start + length))
        prefix += [rows[first : first + size] for first in range(0, length, size)]
        start += length
    video = {}
    for row, place in enumerate(itertools.product(*map(range, grid)), start):
        corner = tuple(index // side for index, side in zip(place, box, strict=True))
        video.setdefault(corner, []).append(row)
    return prefix, [video[corner] for corner in sorted(video)]


def attention(query, key, value, gate, prefix, video, kept):
    """Each tensor is [batch, rows, heads, head size]."""
    tiles, output = prefix + video, torch.empty(query.shape, dtype=torch.float64)
    rows, root = query.shape[1], math.sqrt(query.shape[3])
    for sample, head in itertools.product(range(len(query)), range(query.shape[2])):
        q, k, v, g = (x[sample, :, head].double() for x in (query, key, value, gate))
        q_mean, k_mean, v_mean = (torch.stack([x[t].mean(0) for t in tiles]) for x in (q, k, v))
        scores = q_mean @ k_mean.T / root
        visible, coarse = torch.zeros(rows, rows, dtype=torch.bool), torch.empty_like(q)
        for index, tile in enumerate(tiles):
            seen = tiles
            if index >= len(prefix):
                best = scores[index, len(prefix) :].argsort(descending=True)[:kept]
                seen = prefix + [video[choice] for choice in best]
            visible[torch.tensor(tile)[:, None], torch.tensor([*itertools.chain(*seen)])] = True
            coarse[tile] = scores[index].softmax(0) @ v_mean
        fine = (q @ k.T / root).masked_fill(~visible, -math.inf).softmax(1) @ v
        output[sample, :, head] = fine + g * coarse
    return output


def stock_pipeline(folder, kept, adapter=None):
    """Returns diffusers' pipeline with this attention, for `CLIP`. With no adapter it is V2."""
    pipeline = seeded.load_stock(folder, adapter)
    gates, segments = list(seeded.gate_tensors(folder).values()), []

    def note_segments(module, args, kwargs):
        segments[:] = len(kwargs["text_indices"]), len(kwargs["audio_indices"])

    def processor(gate, attn, x, rotary, mask):
        q, k, v, g = (
            (x @ weight.T).unflatten(2, (attn.heads, -1))
            for weight in (attn.to_q.weight, attn.to_k.weight, attn.to_v.weight, gate)
        )
        q, k = (_apply_rotary_emb(x, *rotary) for x in (attn.norm_q(q), attn.norm_k(k)))
        output = attention(q, k, v, g, *tiles_of(segments, GRID), kept)
        return attn.to_out[0](output.flatten(2).float())

    pipeline.transformer.register_forward_pre_hook(note_segments, with_kwargs=True)
    for block, gate in zip(pipeline.transformer.transformer_blocks, gates, strict=True):
        block.attn.processor = partial(processor, gate)
    if adapter is None:
        pipeline.scheduler = _EightSteps(10.0, shift_provided_sigmas=True)
        pipeline.audio_scheduler = _EightSteps(3.0, shift_provided_sigmas=True)
    return pipeline


class _EightSteps(MiniMaxH3Scheduler):
    def set_timesteps(self, steps, device):
        sigmas = [0.999, 0.874, 0.749, 0.624, 0.5, 0.375, 0.25, 0.125, 0]
        super().set_timesteps(device=device, sigmas=sigmas)
