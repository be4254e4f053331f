"""cuDNN's attention. Its operator is called directly, since torch's switches are process-wide."""

from collections.abc import Callable

import torch
from torch import Tensor

from omni_core.api import Attention, AttentionShape, Kernel, Limits, OmniError, Problem
from omni_cuda.architectures import AMPERE_AND_LATER

_CUDNN_9 = 90_000


def _load() -> Callable[[Attention], Tensor]:
    version = torch.backends.cudnn.version()
    if (version or 0) < _CUDNN_9:
        raise OmniError(f"it needs cuDNN 9, and torch has {version or 'none'}")
    return _attend


def _attend(call: Attention) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (call.query, call.key, call.value))
    # The positional None and False ask for no bias, and no log-sum-exp.
    output: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, False, is_causal=call.causal, scale=call.scale
    )[0]
    return output.transpose(1, 2)


def _declines(problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    if "causal" in problem.features and shape.queries != shape.keys:
        return "it aligns causal attention to the top left, so it needs as many queries as keys"
    return "it needs more than one key" if shape.keys == 1 else None


def _slower(problem: Problem) -> str | None:
    decoding = problem.shape.queries == 1
    return "it would make a new plan for each decoded token" if decoding else None


KERNEL = Kernel(
    name="cuda.cudnn",
    operator="attention",
    load=_load,
    limits=Limits(
        dtypes={torch.float16, torch.bfloat16},
        features={"causal", "grouped_heads"},
        architectures=AMPERE_AND_LATER,
        max_head_dim=128,
        head_dim_multiple=8,
        views=True,
        alignment=16,
        segments=True,
    ),
    declines=_declines,
    slower=_slower,
)
