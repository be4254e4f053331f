"""The convolution operator, with what models put around it.

    x = upsample(silu(norm(history ++ input)))
    output = (convolve(x, weight) + bias + sample_bias + residual) * output_scale

Features: "video" (5-D tensors), "group_norm", "rms_norm", "strided", and "silu", "upsample",
"history", "sample_bias", "residual" and "output_scale" when those fields are set.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from torch import Size, Tensor


class ConvolutionShape(NamedTuple):
    """A ConvolutionShape gives the sizes of a convolution, for kernel selection."""

    batch: int
    in_channels: int
    out_channels: int
    frames: int
    out_height: int
    out_width: int
    filter: tuple[int, ...]
    """Depth, height and width. An image's depth is 1."""
    stride: int
    padding: tuple[int, int, int, int]


@dataclass(slots=True, kw_only=True)
class GroupNorm:
    """A GroupNorm normalizes an image's channels in groups. It is not used for video.

    Weight and bias are [channels] or [batch, channels].
    """

    groups: int
    epsilon: float
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(slots=True, kw_only=True)
class RmsNorm:
    """An RmsNorm computes x / sqrt(mean(x^2) + epsilon) over each pixel's channels.

    Weight and bias are [channels].
    """

    epsilon: float
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(slots=True, kw_only=True)
class Convolution:
    """A Convolution is one call to a convolution kernel, with the work that is fused around it.

    Inputs may have any strides, and the kernel chooses the output's.
    """

    operator: ClassVar[str] = "convolution"
    input: Tensor
    """[batch, channels, height, width], or [batch, channels, frames, height, width]. Video is
    causal: an output frame reads its own input frame and earlier ones."""
    weight: Tensor
    bias: Tensor | None = None
    stride: int = 1
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Zeros at the left, right, top and bottom, added after the norm, SiLU and upsampling."""
    norm: GroupNorm | RmsNorm | None = None
    silu: bool = False
    upsample: bool = False
    """Doubles height and width by repeating pixels."""
    history: Tensor | None = None
    """The frames just before `input`, as yet unnormalized. Earlier ones count as padding."""
    sample_bias: Tensor | None = None
    """[batch, out_channels], or [1, out_channels]."""
    residual: Tensor | None = None
    """Has the output's shape."""
    output_scale: float = 1.0

    @property
    def shape(self) -> ConvolutionShape:
        """The call's sizes, as its `Problem` gives them."""
        return _shape(self.input.shape, self.weight.shape, self.stride, self.padding, self.upsample)


@lru_cache(maxsize=4096)
def _shape(
    input: Size, weight: Size, stride: int, padding: tuple[int, int, int, int], upsample: bool
) -> ConvolutionShape:
    batch, channels, *frames, height, width = input
    out_channels, _, *filter_size = weight
    left, right, top, bottom = padding
    zoom = 2 if upsample else 1
    return ConvolutionShape(
        batch,
        channels,
        out_channels,
        frames[0] if frames else 1,
        (height * zoom + top + bottom - filter_size[-2]) // stride + 1,
        (width * zoom + left + right - filter_size[-1]) // stride + 1,
        tuple(filter_size) if frames else (1, *filter_size),
        stride,
        padding,
    )
