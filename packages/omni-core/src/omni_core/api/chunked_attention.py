"""An attention kernel for devices on which torch's own is wrong, or takes quadratic memory."""

import torch
from torch import Tensor

from omni_core.api.attention import Attention
from omni_core.api.kernel import Kernel, Limits

_MAX_SCORES = 1 << 26  # They take 256 MiB.


def chunked_attention_kernel(name: str) -> Kernel:
    """Returns a kernel that takes every call, as two float32 products for each chunk of queries.

    It is slow, but its memory is bounded. List it after the backend's other attention kernels.
    """
    features = {"intervals", "bool_mask", "additive_mask", "grouped_heads", "value_dim"}
    limits = Limits(
        dtypes={torch.float16, torch.bfloat16, torch.float32, torch.float64},
        features={*features, "gradients"},
        max_head_dim=1 << 16,
        views=True,
    )
    return Kernel(name=name, operator="attention", load=lambda: _attend, limits=limits)


def _attend(call: Attention) -> Tensor:
    batch, queries, heads, _ = call.query.shape
    keys, key_heads = call.key.shape[1:3]
    precise = torch.promote_types(call.query.dtype, torch.float32)
    key, value = call.key.to(precise), call.value.to(precise)
    position = torch.arange(keys, device=key.device)
    output = call.query.new_empty(batch, queries, heads, value.shape[3])
    step = max(1, _MAX_SCORES // (batch * heads * keys))
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        query = (call.query[:, rows].to(precise) * call.scale).unflatten(2, (key_heads, -1))
        scores = torch.einsum("bqhgd,bkhd->bhgqk", query, key).flatten(1, 2)
        if call.mask is not None:
            mask = call.mask.expand(-1, -1, queries, -1)[:, :, rows]
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if call.intervals is not None:
            start, stop = call.intervals.start[:, None, rows], call.intervals.stop[:, None, rows]
            inside = (position >= start[..., None]) & (position < stop[..., None])
            scores = scores.where(inside, -torch.inf)
        sees_no_key = scores.amax(-1, keepdim=True) == -torch.inf
        weights = (
            scores.masked_fill(sees_no_key, 0.0)
            .softmax(-1)
            .to(precise)
            .unflatten(1, (key_heads, -1))
        )
        attended = torch.einsum("bhgqk,bkhd->bqhgd", weights, value).flatten(2, 3)
        output[:, rows] = attended.masked_fill(sees_no_key.transpose(1, 2), 0.0)
    return output
