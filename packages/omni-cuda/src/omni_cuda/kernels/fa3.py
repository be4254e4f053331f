"""FlashAttention-3, through the optional fa3-fwd binding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Attention, AttentionShape, Kernel, Limits, OmniError, Problem


def _load() -> Callable[[Attention], Tensor]:
    try:
        import fa3_fwd_interface
    except ModuleNotFoundError as error:
        raise OmniError(f"{error}: install `omni-cuda[fa3]`") from error
    return partial(_attend, fa3_fwd_interface)


def _attend(fa3: Any, call: Attention) -> Any:
    options = {"softmax_scale": call.scale, "causal": call.causal}
    if (packing := call.packing) is None:
        return fa3.flash_attn_func(q=call.query, k=call.key, v=call.value, **options)
    return fa3.flash_attn_varlen_func(
        q=call.query[0],
        k=call.key[0],
        v=call.value[0],
        cu_seqlens_q=packing.query_offsets,
        cu_seqlens_k=packing.key_offsets,
        max_seqlen_q=packing.longest_query,
        max_seqlen_k=packing.longest_key,
        **options,
    )[None]


def _slower(problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    if "intervals" in problem.features:
        short = shape.keys < 2048
        return "one launch is faster than segments under 2,048 keys" if short else None
    if shape.queries == shape.keys and 1 < shape.keys <= 512 and shape.head_dim == 128:
        return "cuDNN is faster up to 512 tokens at this head size"
    return None


KERNEL = Kernel(
    name="cuda.fa3",
    operator="attention",
    load=_load,
    limits=Limits(
        dtypes={torch.bfloat16},  # The wheel is built without float16.
        features={"intervals", "grouped_heads"},
        architectures={"sm_90"},  # It imports on Blackwell, and then fails to launch.
        max_head_dim=256,
        head_dim_multiple=8,
        views=True,
        alignment=16,
        segments=True,
        packed=True,
    ),
    slower=_slower,
)
