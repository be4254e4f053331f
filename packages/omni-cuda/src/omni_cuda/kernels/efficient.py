"""torch's memory-efficient attention, for calls that torch would otherwise leave to its math.

That fallback keeps every score in memory. torch takes it for grouped heads and odd head sizes, and
for bfloat16 on a GPU before Ampere. Each of those is put in a form that the fused kernel takes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Attention, AttentionShape, Kernel, Limits, Problem
from omni_cuda.architectures import has_bfloat16

_HEAD_DIM_MULTIPLE = 8
_MASKS = {"bool_mask", "additive_mask"}


def kernel(architecture: Callable[[], str]) -> Kernel:
    """Returns the kernel's record. `architecture` is called only once there is a call to judge."""
    return Kernel(
        name="cuda.efficient",
        operator="attention",
        load=lambda: partial(_attend, has_bfloat16(architecture())),
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16, torch.float32},
            features={"causal", *_MASKS, "grouped_heads", "value_dim"},
            max_head_dim=1024,
            views=True,
            alignment=16,
            segments=True,
        ),
        declines=_declines,
        slower=partial(_slower, architecture),
    )


def _attend(takes_bfloat16: bool, call: Attention) -> Tensor:
    dtype = call.query.dtype
    if dtype == torch.bfloat16 and not takes_bfloat16:
        dtype = torch.float32  # float16 lacks its range.

    def prepared(x: Tensor) -> Tensor:
        x = x.to(dtype)
        if padding := -x.shape[3] % _HEAD_DIM_MULTIPLE:
            x = functional.pad(x, (0, padding))
        if (group := call.query.shape[2] // x.shape[2]) > 1:
            x = x.repeat_interleave(group, dim=2)
        return x.transpose(1, 2)

    mask = call.mask
    if mask is not None:  # The kernel also needs each row of the mask to be dense.
        mask = mask if mask.dtype == torch.bool else mask.to(dtype)
        mask = mask.expand(-1, -1, -1, call.key.shape[1])
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
    query, key, value = map(prepared, (call.query, call.key, call.value))
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=call.causal, scale=call.scale
    )
    return output.transpose(1, 2)[..., : call.value.shape[3]].to(call.query.dtype)


def _declines(problem: Problem) -> str | None:
    if "causal" in problem.features and problem.shape.queries != problem.shape.keys:
        return "it aligns causal attention to the top left, so it needs as many queries as keys"
    return None


def _slower(architecture: Callable[[], str], problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    is_odd = shape.head_dim % _HEAD_DIM_MULTIPLE or shape.value_dim % _HEAD_DIM_MULTIPLE
    is_grouped = "grouped_heads" in problem.features
    if has_bfloat16(architecture()):
        # With a mask, cuDNN may take grouped heads, and the reference goes a few rows at a time.
        falls_to_math = is_odd or (is_grouped and problem.features.isdisjoint(_MASKS))
    else:
        falls_to_math = is_odd or is_grouped or problem.dtype == torch.bfloat16
    return None if falls_to_math else "torch takes this call as it is"
