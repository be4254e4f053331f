"""torch's own SDPA, which runs on oneDNN."""

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Attention, Kernel, Limits, Problem


def _attend(call: Attention) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (call.query, call.key, call.value))
    grouped = query.shape[1] != key.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, call.mask, is_causal=call.causal, scale=call.scale, enable_gqa=grouped
    ).transpose(1, 2)


def _declines(problem: Problem) -> str | None:
    if "causal" in problem.features and problem.shape.queries != problem.shape.keys:
        return "its causal mask is top-left, so it needs as many queries as keys"
    return None


KERNEL = Kernel(
    name="xpu.sdpa",
    operator="attention",
    load=lambda: _attend,
    limits=Limits(
        dtypes={torch.float16, torch.bfloat16, torch.float32},
        features={"causal", "bool_mask", "additive_mask", "grouped_heads"},
        max_head_dim=576,
        views=True,
        alignment=16,
        segments=True,
    ),
    declines=_declines,
)
