"""Provides the public `attend`, which works both eagerly and under torch.compile."""

import torch
from torch import Tensor

from omni_core.config.settings import requested_platform
from omni_core.kernels import custom_ops, reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.intervals import Spans
from omni_core.kernels.platforms import selector_for


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    full_attn_spans: Spans | None = None,
    key_padding: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Runs attention over [batch, sequence, heads, dim] tensors, on the best kernel for the call.

    Query i sits at position i + Sk - Sq. A row that sees no key gives zeros.

    Args:
        causal: A query sees keys up to its position.
        full_attn_spans: For each sample, sorted, disjoint [a, b) pairs. A query inside one sees
            every key below b, and any other is causal. Replaces `causal` and `mask`.
        key_padding: Boolean [batch, Sk]; True keeps. Always applies.
        mask: Broadcasts to [batch, heads, Sq, Sk]. Boolean (True keeps) or added to the scores.
        scale: Multiplies the scores; 1 / sqrt(dim) by default.
        kernel: Runs this kernel, or raises with its reason for refusing.
    """
    call = AttentionRequest(q, k, v, causal, full_attn_spans, key_padding, mask, scale)
    if 0 in call.shape:
        return q.new_zeros(*q.shape[:3], v.shape[3])
    if not torch.compiler.is_compiling():
        return _run(call, kernel)
    if custom_ops.applies(q, k, v, mask):
        return custom_ops.attention(call, None, kernel)
    if kernel in (None, "reference"):
        return reference.attention(call.prepare(reference.KERNELS["attention"]))
    output: Tensor = torch.compiler.disable(_run)(call, kernel)
    return output


def _run(call: AttentionRequest, kernel: str | None) -> Tensor:
    selector = selector_for(requested_platform(None), call.query.device.type)
    output, _ = call.run(selector, kernel)
    return output
