"""torch_npu's fusion attention."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Attention, AttentionShape, Kernel, Limits, OmniError, Problem
from omni_npu.architectures import is_first_generation

_FULL, _EXPLICIT_MASK, _BOTTOM_RIGHT = 0, 1, 3  # Values of `sparse_mode`.
_MAX_HEADS, _MAX_LENGTH = 256, 1 << 20


def kernel(architecture: Callable[[], str]) -> Kernel:
    """Returns the kernel's record. `architecture` is called only when the kernel loads."""
    return Kernel(
        name="npu.fusion_attention",
        operator="attention",
        load=partial(_load, architecture),
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16, torch.float32},
            features={"intervals", "bool_mask", "grouped_heads"},
            max_head_dim=768,
            segments=True,
            packed=True,
        ),
        declines=_declines,
    )


def _load(architecture: Callable[[], str]) -> Callable[[Attention], Tensor]:
    if is_first_generation(architecture()):
        raise OmniError(f"the {architecture()} does not have it")
    import torch_npu

    return partial(_attend, torch_npu.npu_fusion_attention)


def _attend(fusion_attention: Any, call: Attention) -> Any:
    query, key, value, packing = call.query, call.key, call.value, call.packing
    # The scale is always given, since its default is 1. In its masks, True hides a key. It
    # ignores `sparse_mode` unless it is given a mask, so even causal attention needs one.
    options: dict[str, Any] = {"head_num": query.shape[2], "scale": call.scale}
    options["sparse_mode"] = _FULL
    if call.causal:
        options.update(atten_mask=compressed_causal(query.device), sparse_mode=_BOTTOM_RIGHT)
    elif call.mask is not None:
        # A mask for each head must also be one for each sample.
        samples = len(query) if call.mask.shape[1] > 1 else -1
        blocked = (~call.mask).expand(samples, -1, query.shape[1], key.shape[1])
        options.update(atten_mask=blocked.contiguous(), sparse_mode=_EXPLICIT_MASK)
    if packing is None:
        return fusion_attention(query, key, value, input_layout="BSND", **options)[0]
    options.update(
        actual_seq_qlen=list(packing.query_ends), actual_seq_kvlen=list(packing.key_ends)
    )
    return fusion_attention(query[0], key[0], value[0], input_layout="TND", **options)[0][None]


@cache
def compressed_causal(device: torch.device) -> Tensor:
    """The one mask that it takes for causal attention of any length."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _declines(problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    if shape.heads > _MAX_HEADS:
        return f"there are {shape.heads} heads; it supports {_MAX_HEADS}"
    packed_samples = shape.batch if "intervals" in problem.features else 1
    if (tokens := packed_samples * max(shape.queries, shape.keys)) > _MAX_LENGTH:
        return f"there are {tokens} tokens; it supports {_MAX_LENGTH}"
    return None
