"""The operators that save passes over memory. Each computes in float32 or better.

A problem's shape is that of `input`. Tensors are not empty, and may have any strides. With the
feature "mixed_dtypes", the other tensors or the output's `dtype` differ from the input's dtype.
Autocast has no effect on these operators.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from omni_core.api.convolution import GroupNorm


@dataclass(slots=True, kw_only=True)
class RmsNormalization:
    """An RmsNormalization computes input / sqrt(mean(input^2) + epsilon) * weight.

    The mean is over the last dimension.
    """

    operator: ClassVar[str] = "rms_norm"
    input: Tensor
    epsilon: float
    weight: Tensor | None = None
    dtype: torch.dtype
    """The output's dtype."""


@dataclass(slots=True, kw_only=True)
class Rope:
    """A Rope applies rotary position embeddings to the first channels of each head.

    It computes x * cos + turn(x) * sin, where turn(a, b) = (-b, a).

    Features: "norm", "interleaved", "partial" (the tables are narrower than a head) and
    "sample_tables" (they have a batch of more than one).
    """

    operator: ClassVar[str] = "rope"
    input: Tensor
    """[batch, sequence, heads, dim]"""
    cos: Tensor
    """[batch or 1, sequence, rotated channels], as is `sin`."""
    sin: Tensor
    interleaved: bool = False
    """Neighbouring channels are a pair. Otherwise the two halves of the rotated channels are."""
    epsilon: float | None = None
    """When set, each whole head is RMS-normalized first, and multiplied by `weight`."""
    weight: Tensor | None = None


@dataclass(slots=True, kw_only=True)
class SwiGlu:
    """A SwiGlu computes input * silu(gate). The two have one shape and dtype."""

    operator: ClassVar[str] = "swiglu"
    input: Tensor
    gate: Tensor


@dataclass(slots=True, kw_only=True)
class ScaledResidual:
    """A ScaledResidual computes residual + input * scale.

    All are [batch, sequence, channels], and `scale` may be expanded.
    """

    operator: ClassVar[str] = "scaled_residual"
    input: Tensor
    scale: Tensor
    residual: Tensor
    dtype: torch.dtype


@dataclass(slots=True, kw_only=True)
class GroupNormSilu:
    """A GroupNormSilu computes silu(norm(input)) for [batch, channels, height, width].

    The kernel chooses the output's strides.
    """

    operator: ClassVar[str] = "group_norm_silu"
    input: Tensor
    norm: GroupNorm
    dtype: torch.dtype
