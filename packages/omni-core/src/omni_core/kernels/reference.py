"""The reference kernels, in plain torch. They take every call, and define the right result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import (
    Attention,
    Convolution,
    GroupNorm,
    GroupNormSilu,
    Kernel,
    Limits,
    Platform,
    RmsNorm,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
    VaeDecode,
    VaeEncode,
)
from omni_core.kernels.linear import linear
from omni_core.kernels.reference_block_sparse import (
    block_sparse_attention,
    judge_block_sparse_attention,
)
from omni_core.kernels.reference_decoding import judge_paged_attention, paged_attention
from omni_core.kernels.reference_experts import experts

# Masks are built for this many query-key pairs at a time, so memory stays linear.
_MASK_ELEMENTS = 1 << 22
_SCORE_ELEMENTS = 1 << 26  # Likewise, for the scores of `math_attention`.


class ReferencePlatform(Platform):
    """The ReferencePlatform runs on the CPU, and has no kernels but the reference."""

    device_type = "cpu"


def attention(call: Attention) -> Tensor:
    """Runs torch's attention, a few rows at a time where it needs a dense mask."""
    query, key, value = (x.transpose(1, 2) for x in (call.query, call.key, call.value))
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    grouped = key.shape[1] != heads
    square_causal = call.causal and queries == keys  # torch aligns causal to the top left.
    if call.mask is None and (call.intervals is None or square_causal):
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=square_causal, scale=call.scale, enable_gqa=grouped
        ).transpose(1, 2)

    mask_heads = 1 if call.mask is None else call.mask.shape[1]
    step = max(64, _MASK_ELEMENTS // (batch * mask_heads * keys))
    output = query.new_empty(0)
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        mask, blind = open_blind_rows(_dense_mask(call, rows))
        attended = functional.scaled_dot_product_attention(
            query[:, :, rows], key, value, mask, scale=call.scale, enable_gqa=grouped
        )
        if first == 0:  # Its dtype, under autocast, is not the query's.
            output = attended.new_empty(batch, queries, heads, attended.shape[-1])
        output[:, rows] = attended.masked_fill(blind, 0.0).transpose(1, 2)
    return output


def math_attention(call: Attention) -> Tensor:
    """Computes attention from its definition, to judge other kernels.

    It avoids torch's fused kernels, which are wrong on some devices.
    """
    batch, queries, heads, _ = call.query.shape
    keys, key_heads = call.key.shape[1:3]
    output = call.query.new_empty(batch, queries, heads, call.value.shape[3])
    step = max(1, _SCORE_ELEMENTS // (batch * keys))
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        masked = call.mask is not None or call.intervals is not None
        mask, blind = open_blind_rows(_dense_mask(call, rows)) if masked else (None, None)
        for head in range(heads):  # One at a time, so that the float32 copies are small.
            key_head = head // (heads // key_heads)
            key, value = call.key[:, :, key_head], call.value[:, :, key_head]
            scores = _wide(call.query[:, rows, head]) * call.scale @ _wide(key).mT
            if mask is not None:
                head_mask = mask[:, head % mask.shape[1]]
                is_boolean = head_mask.dtype == torch.bool
                scores = restrict(scores, head_mask) if is_boolean else scores + head_mask
            output[:, rows, head] = scores.softmax(-1) @ _wide(value)
        if blind is not None:
            output[:, rows].masked_fill_(blind.transpose(1, 2), 0.0)
    return output


def open_blind_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Unmasks the blind rows, which see no key. Returns the new mask, and which rows those are.

    Some devices give NaN for a blind row. The caller must zero the output of these rows.
    """
    blind = ~visible(mask).any(-1, keepdim=True)
    return mask.masked_fill(blind, True if mask.dtype == torch.bool else 0.0), blind


def visible(mask: Tensor) -> Tensor:
    """Returns which keys a boolean or additive mask lets each query see."""
    return mask if mask.dtype == torch.bool else mask != -torch.inf


def restrict(mask: Tensor, keep: Tensor) -> Tensor:
    """Hides the keys that `keep` does not have. The mask stays boolean or additive."""
    return mask & keep if mask.dtype == torch.bool else torch.where(keep, mask, -torch.inf)


def _dense_mask(call: Attention, rows: slice) -> Tensor:
    mask = call.mask
    if mask is not None:
        mask = mask.expand(-1, -1, call.query.shape[1], call.key.shape[1])[:, :, rows]
    if call.intervals is None:
        assert mask is not None
        return mask
    position = torch.arange(call.key.shape[1], device=call.key.device, dtype=torch.int32)
    start, stop = (x[:, None, rows, None] for x in (call.intervals.start, call.intervals.stop))
    inside = (position >= start) & (position < stop)
    return inside if mask is None else restrict(mask, inside)


def convolution(call: Convolution) -> Tensor:
    """Runs each part of a fused convolution as a separate operation."""
    x = call.input
    video = x.dim() == 5
    if call.history is not None:
        x = torch.cat([call.history, x], dim=2)
    if call.norm is not None:
        x = _normalize(x, call.norm)
    if call.silu:
        x = functional.silu(x)
    if call.upsample:
        x = functional.interpolate(x, scale_factor=(1.0, 2.0, 2.0) if video else 2.0)
    if video:
        missing_frames = call.input.shape[2] + call.weight.shape[2] - 1 - x.shape[2]
        x = functional.pad(x, (*call.padding, missing_frames, 0))
        x = functional.conv3d(x, call.weight, call.bias, (1, call.stride, call.stride))
    elif len(set(call.padding)) == 1:
        x = functional.conv2d(x, call.weight, call.bias, call.stride, call.padding[0])
    else:
        x = functional.conv2d(functional.pad(x, call.padding), call.weight, call.bias, call.stride)
    if call.sample_bias is not None:
        x = x + _per_channel(call.sample_bias, x)
    if call.residual is not None:
        x = x + call.residual
    return x if call.output_scale == 1 else x * call.output_scale


def _normalize(x: Tensor, norm: GroupNorm | RmsNorm) -> Tensor:
    if isinstance(norm, GroupNorm):
        x = functional.group_norm(x.contiguous(), norm.groups, eps=norm.epsilon)
    else:
        wide = _wide(x)
        x = (wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + norm.epsilon)).to(x.dtype)
    if norm.weight is not None:
        x = x * _per_channel(norm.weight, x)
    return x if norm.bias is None else x + _per_channel(norm.bias, x)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, like.shape[1], *[1] * (like.dim() - 2))


def rms_norm(call: RmsNormalization) -> Tensor:
    """Normalizes the last dimension, in float32 or better."""
    x = _wide(call.input)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + call.epsilon)
    return (x if call.weight is None else x * call.weight).to(call.dtype)


def rope(call: Rope) -> Tensor:
    """Rotates each head's first channels, after the norm if the call has one."""
    x = _wide(call.input)
    if call.epsilon is not None:
        norm = RmsNormalization(input=x, epsilon=call.epsilon, weight=call.weight, dtype=x.dtype)
        x = rms_norm(norm)
    rotated, rest = x.tensor_split([call.cos.shape[2]], dim=-1)
    pair_dim = -1 if call.interleaved else -2
    pairs = rotated.unflatten(-1, (-1, 2) if call.interleaved else (2, -1))
    first, second = pairs.unbind(pair_dim)
    turned = torch.stack([-second, first], dim=pair_dim).flatten(-2)
    rotated = rotated * call.cos[:, :, None] + turned * call.sin[:, :, None]
    return torch.cat([rotated.to(call.input.dtype), rest.to(call.input.dtype)], dim=-1)


def swiglu(call: SwiGlu) -> Tensor:
    """Multiplies the input by the SiLU of the gate."""
    return (call.input * functional.silu(_wide(call.gate))).to(call.input.dtype)


def scaled_residual(call: ScaledResidual) -> Tensor:
    """Adds the scaled input to the residual."""
    return (call.residual + _wide(call.input) * call.scale).to(call.dtype)


def group_norm_silu(call: GroupNormSilu) -> Tensor:
    """Normalizes by groups and applies SiLU, in float32 or better."""
    return functional.silu(_normalize(_wide(call.input), call.norm)).to(call.dtype)


def vae_decode(call: VaeDecode) -> Tensor:
    """Decodes with the library's own code."""
    return call.stock()


def vae_encode(call: VaeEncode) -> Tensor:
    """Encodes with the library's own code."""
    return call.stock()


def _wide(x: Tensor) -> Tensor:
    """Returns the tensor in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _kernel(operator: str, function: Callable[[Any], Tensor]) -> Kernel:
    anything = Limits(dtypes=(), views=True)  # Selection does not consult these.
    return Kernel(
        name="reference", operator=operator, load=lambda: function, limits=anything, proven=True
    )


_FUNCTIONS = (
    attention,
    block_sparse_attention,
    convolution,
    linear,
    paged_attention,
    experts,
    rms_norm,
    rope,
    swiglu,
    scaled_residual,
    group_norm_silu,
    vae_decode,
    vae_encode,
)
KERNELS = {function.__name__: _kernel(function.__name__, function) for function in _FUNCTIONS}
"""The reference kernel of each operator."""
JUDGES: dict[str, Callable[[Any], Tensor]] = {name: KERNELS[name].load() for name in KERNELS}
"""For each operator, the function whose result other kernels are compared with."""
JUDGES["attention"] = math_attention
JUDGES["block_sparse_attention"] = judge_block_sparse_attention
JUDGES["paged_attention"] = judge_paged_attention
