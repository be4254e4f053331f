"""torch's fused SDPA, on the GPUs and head sizes where it is right."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Attention, AttentionShape, Kernel, Limits, OmniError, Problem
from omni_rocm.architectures import MAX_RADEON_HEAD_DIM, RADEON, WITH_FUSED_ATTENTION


def is_fused(device: torch.device) -> bool:
    """Returns whether torch has a fused kernel for this GPU, and would not fall to its math.

    Which GPUs count as experimental changes with each release of AOTriton, so torch is asked.
    """
    x = torch.empty(1, 1, 16, 64, dtype=torch.float16, device=device)
    # These ask for no mask, no dropout, no causal mask and no grouped heads.
    call = torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, False, False)
    return torch.backends.cuda.can_use_efficient_attention(call)


def kernel(architecture: Callable[[], str], is_fused_here: Callable[[], bool]) -> Kernel:
    """Returns the kernel's record. The two are called only once there is a call to judge."""
    return Kernel(
        name="rocm.sdpa",
        operator="attention",
        load=partial(_load, architecture, is_fused_here),
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16, torch.float32},
            features={"causal", "bool_mask", "additive_mask", "grouped_heads", "gradients"},
            architectures=WITH_FUSED_ATTENTION,
            max_head_dim=512,
            views=True,
            alignment=16,
            segments=True,
        ),
        declines=partial(_declines, architecture),
    )


def _load(
    architecture: Callable[[], str], is_fused_here: Callable[[], bool]
) -> Callable[[Attention], Tensor]:
    if not is_fused_here():
        raise OmniError(
            f"this torch has no fused attention for {architecture()}, or only with "
            "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"
        )
    return _attend


def _attend(call: Attention) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (call.query, call.key, call.value))
    if (group := query.shape[1] // key.shape[1]) > 1:  # With a mask, torch would fall to math.
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, call.mask, is_causal=call.causal, scale=call.scale
    ).transpose(1, 2)


def _declines(architecture: Callable[[], str], problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    if "causal" in problem.features and shape.queries != shape.keys:
        return "it aligns causal attention to the top left, so it needs as many queries as keys"
    if shape.head_dim > MAX_RADEON_HEAD_DIM and architecture() in RADEON:
        return f"on {architecture()} it can be wrong for heads over {MAX_RADEON_HEAD_DIM}"
    return None
