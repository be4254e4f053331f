"""Attention in float64, written from its definition and sharing no code with the product."""

import torch


def attention(q, k, v, causal=False, full_attn_spans=None, key_padding=None, mask=None, scale=None):
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    bias = torch.zeros(batch, heads, queries, keys, dtype=torch.float64)
    for sample in range(batch):
        for row in range(queries):
            position = row + keys - queries
            stop = position + 1 if causal or full_attn_spans is not None else keys
            for start, end in full_attn_spans[sample] if full_attn_spans else ():
                if start <= position < end:
                    stop = end
            bias[sample, :, row, max(stop, 0) :] = -torch.inf
    if mask is not None and full_attn_spans is None:
        bias = bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if key_padding is not None:
        bias = bias.masked_fill(~key_padding[:, None, None], -torch.inf)
    k, v = (x.double().nan_to_num().repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (
        dim**-0.5 if scale is None else scale
    )
    return torch.einsum("bhqk,bkhd->bqhd", (scores + bias).softmax(-1).nan_to_num(), v)
