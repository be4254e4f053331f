"""AITER and flash-attn, which are built from source. They share their keywords."""

from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Attention, Kernel, Limits, OmniError
from omni_rocm.architectures import INSTINCT


def _load(name: str) -> Callable[[Attention], Tensor]:
    library = import_module(name)
    if not hasattr(library, "flash_attn_varlen_func"):  # An unrelated `aiter` is published.
        raise OmniError(f"the installed `{name}` has no attention; build AMD's from source")
    return partial(_attend, library)


def _attend(library: Any, call: Attention) -> Any:
    options = {"softmax_scale": call.scale, "causal": call.causal}
    # AITER asserts on inputs that track gradients, even where gradients are off.
    query, key, value = (x.detach() for x in (call.query, call.key, call.value))
    if (packing := call.packing) is None:
        return library.flash_attn_func(q=query, k=key, v=value, **options)
    return library.flash_attn_varlen_func(
        q=query[0],
        k=key[0],
        v=value[0],
        cu_seqlens_q=packing.query_offsets,
        cu_seqlens_k=packing.key_offsets,
        max_seqlen_q=packing.longest_query,
        max_seqlen_k=packing.longest_key,
        **options,
    )[None]


def _kernel(library: str, architectures: Collection[str]) -> Kernel:
    return Kernel(
        name=f"rocm.{library}",
        operator="attention",
        load=partial(_load, library),
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16},
            features={"intervals", "grouped_heads"},
            architectures=architectures,
            max_head_dim=256,
            head_dim_multiple=8,
            views=True,
            alignment=16,
            segments=True,
            packed=True,
        ),
    )


AITER = _kernel("aiter", {"gfx942", "gfx950"})
FLASH_ATTN = _kernel("flash_attn", INSTINCT)
