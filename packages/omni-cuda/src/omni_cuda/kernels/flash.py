"""Binds torch's FlashAttention-2.

Its aten operator is called directly, since that aligns causal attention to the bottom right, where
SDPA aligns it to the top left.
"""

import torch
from torch import Tensor

from omni_core.api import Attention, Kernel, Limits
from omni_cuda.architectures import AMPERE_AND_LATER


def _attend(call: Attention) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (call.query, call.key, call.value))
    output: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(
        query, key, value, is_causal=call.causal, scale=call.scale
    )[0]
    return output.transpose(1, 2)


KERNEL = Kernel(
    name="cuda.flash",
    operator="attention",
    load=lambda: _attend,
    limits=Limits(
        dtypes={torch.float16, torch.bfloat16},
        features={"intervals", "grouped_heads"},
        architectures=AMPERE_AND_LATER,
        max_head_dim=256,
        head_dim_multiple=8,
        views=True,
        alignment=16,
        segments=True,
    ),
)
