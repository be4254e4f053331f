"""intel-extension-for-pytorch, for stacks that are still on torch 2.8.

Its CPU build ignores the scale, and aligns causal attention to the top left. So every call is given
the default scale and, if causal, as many queries as keys, which is right whatever a build does.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Attention, Kernel, Limits, OmniError
from omni_xpu.kernels.packing import queries_and_keys


def _load() -> Callable[[Attention], Tensor]:
    # On any other torch, importing it tries to end the process.
    is_imported = "intel_extension_for_pytorch" in sys.modules
    if not is_imported and not torch.__version__.startswith("2.8."):
        raise OmniError(f"it needs torch 2.8, and this is {torch.__version__}")
    try:
        import intel_extension_for_pytorch as ipex
    except ModuleNotFoundError as error:
        raise OmniError(f"{error}: install `omni-xpu[ipex]`") from error
    return partial(_attend, ipex.llm.functional.varlen_attention)


def _attend(varlen_attention: Any, call: Attention) -> Tensor:
    query, default_scale = call.query, call.query.shape[3] ** -0.5
    if call.scale != default_scale:
        query = query * (call.scale / default_scale)
    dummy_queries = call.key.shape[1] - query.shape[1] if call.causal else 0
    if dummy_queries:
        query = functional.pad(query, (0, 0, 0, 0, dummy_queries, 0))
    queries, keys = queries_and_keys(replace(call, query=query))
    output = query.new_empty(query.shape)
    varlen_attention(
        query=queries.tokens,
        key=keys.tokens,
        value=call.value.flatten(0, 1),
        out=output.flatten(0, 1),
        seqlen_q=queries.offsets,
        seqlen_k=keys.offsets,
        alibi_slopes=None,
        max_seqlen_q=queries.longest,
        max_seqlen_k=keys.longest,
        pdropout=0.0,
        softmax_scale=default_scale,
        zero_tensors=False,
        is_causal=call.causal,
        return_softmax=False,
        gen_=None,
    )
    return output[:, dummy_queries:]


KERNEL = Kernel(
    name="xpu.ipex",
    operator="attention",
    load=_load,
    limits=Limits(
        dtypes={torch.float16, torch.bfloat16},
        features={"intervals", "grouped_heads"},
        max_head_dim=256,
        head_dim_multiple=8,
        alignment=16,
        segments=True,
    ),
)
