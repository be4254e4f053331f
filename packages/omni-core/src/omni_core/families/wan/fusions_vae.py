"""Fuses the blocks of Wan's causal video VAE. Qwen-Image's has the same design."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Convolution, RmsNorm
from omni_core.integrations.fusions.base import (
    Fusion,
    bypass,
    bypass_dropout,
    conv2d,
    is_ordinary,
    require,
    require_batch,
)
from omni_core.integrations.fusions.convolutions import HISTORY_FRAMES, LoneConvolution
from omni_core.integrations.operators import OperatorRunner
from omni_core.internals.diffusers_models import causal_padding


@dataclass(frozen=True)
class RawFrames:
    """A fused block's entry in the VAE's frame cache: a convolution's last frames, before its norm.

    The stock block's entries are plain tensors, which are already normalized and activated.
    """

    frames: Tensor


class CausalConvolution(LoneConvolution):
    """Routes a causal Conv3d, which its caller may give the frames before its input."""

    def describe(self, x: Tensor, cache_x: Tensor | None = None) -> Convolution:
        call = _causal_conv3d(self.module, x)
        if cache_x is not None and call.weight.shape[2] > 1:
            call.history = cache_x.to(x.device)
        return call


class CausalResidualBlock(Fusion):
    """Runs a residual block as two convolutions, which take in its norms and its residual.

    `feat_cache` holds each convolution's last frames, and `feat_idx[0]` is the block's place in it.
    """

    convolution_class = "WanCausalConv3d"
    norm_class = "WanRMS_norm"

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        feat_cache: list[Any] | None = None,
        feat_idx: list[int] | None = None,
    ) -> Tensor:
        block = self.module
        bypass(block.nonlinearity, "SiLU")
        bypass_dropout(block.dropout)
        conv1 = bypass(block.conv1, self.convolution_class)
        conv2 = bypass(block.conv2, self.convolution_class)
        norm1 = _rms_norm(bypass(block.norm1, self.norm_class))
        norm2 = _rms_norm(bypass(block.norm2, self.norm_class))
        require(feat_cache is None or feat_idx, "it was given a cache and no position in it")
        slot = feat_idx[0] if feat_idx else 0
        entries = [None, None] if feat_cache is None else feat_cache[slot : slot + 2]
        has_stock_entry = any(isinstance(entry, Tensor) for entry in entries)
        require(not has_stock_entry, "earlier frames ran unfused")
        history1, history2 = (None if entry is None else entry.frames for entry in entries)

        hidden = ops.convolve(_causal_conv3d(conv1, x, norm=norm1, silu=True, history=history1))
        second = _causal_conv3d(conv2, hidden, norm=norm2, silu=True, history=history2)
        second.residual = block.conv_shortcut(x)
        output = ops.convolve(second)
        if feat_cache is not None and feat_idx:
            feat_cache[slot : slot + 2] = _last_frames(history1, x), _last_frames(history2, hidden)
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


class FrameResample(Fusion):
    """Runs the Sequential that doubles or halves each frame as one convolution."""

    upsample_class = "WanUpsample"

    def fused(self, ops: OperatorRunner, x: Tensor) -> Tensor:
        require(len(self.module) == 2, "it is not a resampling and a convolution")
        first = bypass(self.module[0], "ZeroPad2d", self.upsample_class)
        call = conv2d(bypass(self.module[1], "Conv2d"), x)
        if isinstance(first, nn.ZeroPad2d):
            require(not any(call.padding), "it pads twice")
            call.padding = first.padding
        else:
            doubles = first.scale_factor == (2, 2) and first.mode.startswith("nearest")
            require(doubles, "it is not a doubling")
            call.upsample = True
        return ops.convolve(call)


def _causal_conv3d(layer: Any, x: Tensor, **fused: Any) -> Convolution:
    """Returns the call that a causal Conv3d would make, with further fields set from `fused`."""
    weight = layer.weight
    left, right, top, bottom, frames_before, _ = causal_padding(layer)
    keeps_frames = layer.stride[0] == 1 and frames_before == weight.shape[2] - 1
    require(
        keeps_frames and is_ordinary(layer),
        "its convolution is unusual, or changes the number of frames",
    )
    require_batch(x, weight)
    padding = (left, right, top, bottom)
    return Convolution(
        input=x, weight=weight, bias=layer.bias, stride=layer.stride[1], padding=padding, **fused
    )


def _rms_norm(layer: Any) -> RmsNorm:
    """Returns the description of the VAE's norm over channels, to be fused into a convolution."""
    channels = layer.gamma.numel()
    has_bias = isinstance(layer.bias, Tensor)
    is_plain = layer.channel_first and layer.scale == channels**0.5
    require(is_plain and (has_bias or layer.bias == 0), "its norm is unusual")
    bias = layer.bias.flatten() if has_bias else None
    # The stock layer divides by max(length, 1e-12).
    return RmsNorm(epsilon=1e-24 / channels, weight=layer.gamma.flatten(), bias=bias)


def _last_frames(history: Tensor | None, frames: Tensor) -> RawFrames:
    """Returns the history for a convolution's next call, given the history and input of this."""
    if frames.shape[2] > HISTORY_FRAMES:
        return RawFrames(frames[:, :, -HISTORY_FRAMES:].clone())  # A view would keep them all.
    if frames.shape[2] == HISTORY_FRAMES or history is None:
        return RawFrames(frames)
    return RawFrames(torch.cat([history[:, :, -1:], frames], dim=2))
