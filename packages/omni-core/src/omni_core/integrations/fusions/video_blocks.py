"""Fusions for causal video VAEs, mostly for Wan's and Qwen-Image's, which share one design."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Convolution, RmsNorm
from omni_core.integrations.fusions.base import (
    Fusion,
    bypass,
    bypass_dropout,
    check_input,
    conv2d,
    is_ordinary,
    require,
)
from omni_core.integrations.fusions.image_blocks import LoneConvolution
from omni_core.integrations.operators import Operators

FAMILIES = ("Wan", "QwenImage")
_CONVOLUTIONS = [f"{family}CausalConv3d" for family in FAMILIES]
_NORMS = [f"{family}RMS_norm" for family in FAMILIES]
_UPSAMPLES = [f"{family}Upsample" for family in FAMILIES]
_HISTORY = 2


@dataclass(frozen=True)
class RawFrames:
    """A fused block's entry in the VAE's frame cache. Stock entries are already activated."""

    frames: Tensor


def causal_conv3d(layer: Any, x: Tensor, **fused: Any) -> Convolution:
    weight = layer.weight
    left, right, top, bottom, lead, _ = layer._padding
    causal = is_ordinary(layer) and layer.stride[0] == 1 and lead == weight.shape[2] - 1
    require(causal, "its convolution is unusual, or changes the number of frames")
    check_input(x, weight)
    padding = (left, right, top, bottom)
    return Convolution(
        input=x, weight=weight, bias=layer.bias, stride=layer.stride[1], padding=padding, **fused
    )


def rms_norm(layer: Any) -> RmsNorm:
    channels = bypass(layer, *_NORMS).gamma.numel()
    plain = layer.channel_first and layer.scale == channels**0.5
    require(plain and (isinstance(layer.bias, Tensor) or layer.bias == 0), "its norm is unusual")
    bias = layer.bias.flatten() if isinstance(layer.bias, Tensor) else None
    # The stock layer divides by max(length, 1e-12).
    return RmsNorm(epsilon=1e-24 / channels, weight=layer.gamma.flatten(), bias=bias)


class CausalConvolution(LoneConvolution):
    def describe(self, x: Tensor, cache_x: Tensor | None = None) -> Convolution:
        call = causal_conv3d(self.module, x)
        if cache_x is not None and call.weight.shape[2] > 1:
            call.history = cache_x.to(x.device)
        return call


class PrepaddedConvolution(LoneConvolution):
    """A 3x3x3 Conv3d whose caller pads it in time, so that the first two frames are history."""

    @staticmethod
    def fits(layer: Any) -> bool:
        shape = layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding[0]
        return shape == ((3, 3, 3), (1, 1, 1), (1, 1, 1), 1, 0)

    def describe(self, x: Tensor) -> Convolution:
        layer = self.module
        check_input(x, layer.weight)
        plain = self.fits(layer) and "_conv_forward" not in vars(layer)
        require(plain and x.shape[2] > _HISTORY, "its convolution or its input is unusual")
        _, rows, columns = layer.padding
        padding = (columns, columns, rows, rows)
        if layer.padding_mode != "zeros":
            x, padding = functional.pad(x, (*padding, 0, 0), layer.padding_mode), (0, 0, 0, 0)
        history, x = x[:, :, :_HISTORY], x[:, :, _HISTORY:]
        return Convolution(
            input=x, history=history, weight=layer.weight, bias=layer.bias, padding=padding
        )


class CausalResidualBlock(Fusion):
    def fused(
        self,
        run: Operators,
        x: Tensor,
        feat_cache: list[Any] | None = None,
        feat_idx: list[int] | None = None,
    ) -> Tensor:
        block = self.module
        bypass(block.nonlinearity, "SiLU")
        bypass_dropout(block.dropout)
        conv1, conv2 = bypass(block.conv1, *_CONVOLUTIONS), bypass(block.conv2, *_CONVOLUTIONS)
        norm1, norm2 = rms_norm(block.norm1), rms_norm(block.norm2)
        require(feat_cache is None or feat_idx, "it was given a cache and no position in it")
        slot = feat_idx[0] if feat_idx else 0
        entries = [None, None] if feat_cache is None else feat_cache[slot : slot + 2]
        require(not any(isinstance(e, Tensor) for e in entries), "earlier frames ran unfused")
        history1, history2 = (entry and entry.frames for entry in entries)

        hidden = run.convolve(causal_conv3d(conv1, x, norm=norm1, silu=True, history=history1))
        second = causal_conv3d(conv2, hidden, norm=norm2, silu=True, history=history2)
        second.residual = block.conv_shortcut(x)
        output = run.convolve(second)
        if feat_cache is not None and feat_idx:
            feat_cache[slot : slot + 2] = _latest(history1, x), _latest(history2, hidden)
            feat_idx[0] += 2
        return output

    def stock(self, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, **kwargs: Any) -> Any:
        if feat_idx is not None:
            kwargs["feat_idx"] = feat_idx
        if feat_cache is not None and feat_idx:
            # The block may have been fused for earlier frames of this video.
            for slot, norm in enumerate((self.module.norm1, self.module.norm2), feat_idx[0]):
                if isinstance(feat_cache[slot], RawFrames):
                    feat_cache[slot] = self.module.nonlinearity(norm(feat_cache[slot].frames))
        return super().stock(x, feat_cache, **kwargs)


def _latest(history: Tensor | None, frames: Tensor) -> RawFrames:
    if frames.shape[2] > _HISTORY:
        return RawFrames(frames[:, :, -_HISTORY:].clone())  # A view would keep every frame alive.
    if frames.shape[2] == _HISTORY or history is None:
        return RawFrames(frames)
    return RawFrames(torch.cat([history[:, :, -1:], frames], dim=2))


class FrameResample(Fusion):
    """The Sequential that doubles or halves each frame."""

    def fused(self, run: Operators, x: Tensor) -> Tensor:
        require(len(self.module) == 2, "it is not a resampling and a convolution")
        first = bypass(self.module[0], "ZeroPad2d", *_UPSAMPLES)
        call = conv2d(bypass(self.module[1], "Conv2d"), x)
        if isinstance(first, torch.nn.ZeroPad2d):
            require(not any(call.padding), "it pads twice")
            call.padding = first.padding
        else:
            doubles = first.scale_factor == (2, 2) and first.mode.startswith("nearest")
            require(doubles, "it is not a doubling")
            call.upsample = True
        return run.convolve(call)
