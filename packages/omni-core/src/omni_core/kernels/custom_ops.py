"""Registers attention and convolution with torch, so that compiled graphs run our kernels.

Kernels are selected when the graph runs, as they are in eager mode.
"""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Convolution, GroupNorm, RmsNorm
from omni_core.config.settings import requested_platform
from omni_core.internals.kernel_modes import is_exporting
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.limits import general_problem
from omni_core.kernels.platforms import selector_for

# First-use checks and padding wait for the device, which a captured graph cannot.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def applies(*tensors: Tensor | None) -> bool:
    """Returns whether a compiled graph may use these operators on these tensors.

    They have no backward pass, and an exported graph must run without omni.
    """
    present = [x for x in tensors if x is not None]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in present)
    plain = all(type(x) in (Tensor, nn.Parameter) for x in present)
    return plain and not needs_gradients and not is_exporting()


def attention(call: AttentionRequest, platform: str | None, kernel: str | None) -> Tensor:
    """Puts an attention call into the graph that is being compiled."""
    spans: list[int] = []  # An operator takes only flat lists: (sample, start, end) for each span.
    for sample, sample_spans in enumerate(call.spans or ()):
        for start, end in sample_spans:
            spans += [sample, start, end]
    query, key, value = (x.to(call.dtype) for x in (call.query, call.key, call.value))
    scale = None if call.scale is None else float(call.scale)
    mask = call.usable_mask()
    output: Tensor = _attention(
        query,
        key,
        value,
        bool(call.causal),
        spans,
        call.padding,
        mask,
        scale,
        platform,
        kernel,
    )
    return output


@torch.library.custom_op("omni::attention", mutates_args=(), tags=_TAGS)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    spans: list[int],
    padding: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    platform: str | None,
    kernel: str | None,
) -> Tensor:
    by_sample: list[list[list[int]]] = [[] for _ in range(len(query))]
    for first in range(0, len(spans), 3):
        sample, start, end = spans[first : first + 3]
        by_sample[sample].append([start, end])
    selector = selector_for(requested_platform(platform), query.device.type)
    with torch.no_grad():
        request = AttentionRequest(
            query, key, value, causal, by_sample if spans else None, padding, mask, scale
        )
        output, choice = request.run(selector, kernel)
    selector.compiled_routes[choice.route] += 1
    return output.contiguous()


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


def convolution(call: Convolution, platform: str | None) -> Tensor:
    """Puts a convolution into the graph that is being compiled. Its output is channels-last."""
    norm = call.norm
    output: Tensor = _convolution(
        call.input,
        call.weight,
        call.bias,
        call.history,
        call.sample_bias,
        call.residual,
        None if norm is None else norm.weight,
        None if norm is None else norm.bias,
        None if norm is None else norm.epsilon,
        norm.groups if isinstance(norm, GroupNorm) else 0,
        call.stride,
        list(call.padding),
        call.silu,
        call.upsample,
        call.output_scale,
        platform,
    )
    return output


@torch.library.custom_op("omni::convolution", mutates_args=(), tags=_TAGS)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    sample_bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float | None,
    groups: int,
    stride: int,
    padding: list[int],
    silu: bool,
    upsample: bool,
    output_scale: float,
    platform: str | None,
) -> Tensor:
    tensors = x, weight, bias, history, sample_bias, residual, norm_weight, norm_bias
    call = _rebuild(*tensors, epsilon, groups, stride, padding, silu, upsample, output_scale)
    selector = selector_for(platform, x.device.type)
    with torch.no_grad():
        problem = convolution_problem(call, general_problem("convolution", x))
        output, choice = selector.run(problem, None, lambda kernel: call)
    selector.compiled_routes[choice.route] += 1
    return _channels_last(output)


@_convolution.register_fake
def _(*arguments: Any) -> Tensor:
    return _channels_last(reference.convolution(_rebuild(*arguments[:-1])))


def _rebuild(*arguments: Any) -> Convolution:
    """Builds the call again from the operator's arguments, without the platform."""
    x, weight, bias, history, sample_bias, residual, norm_weight, norm_bias = arguments[:8]
    epsilon, groups, stride, padding, silu, upsample, output_scale = arguments[8:]
    affine = {"epsilon": epsilon, "weight": norm_weight, "bias": norm_bias}
    norm = GroupNorm(groups=groups, **affine) if groups else RmsNorm(**affine)
    return Convolution(
        input=x,
        weight=weight,
        bias=bias,
        stride=stride,
        padding=tuple(padding),
        norm=None if epsilon is None else norm,
        silu=silu,
        upsample=upsample,
        history=history,
        sample_bias=sample_bias,
        residual=residual,
        output_scale=output_scale,
    )


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)
