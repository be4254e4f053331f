"""Fuses the blocks that diffusers' image UNets and VAEs have in common."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions.base import (
    UNKNOWN_ARGUMENTS,
    AttentionFusion,
    Fusion,
    UnfusableError,
    bypass,
    bypass_dropout,
    conv2d,
    group_norm,
    pointwise,
    require,
)
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.sdpa import routed_attention
from omni_core.internals.torch_modules import children_of, weight_and_bias
from omni_core.kernels.attention import AttentionRequest
from omni_core.weights.quantized.layers import QuantizedLinear


class ResnetBlock(Fusion):
    """Runs a ResnetBlock2D as two convolutions, which take in its norms and its residual."""

    uses = ("convolution", "group_norm_silu")

    def fused(
        self, ops: OperatorRunner, x: Tensor, temb: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        block = self.module
        layers = children_of(block)
        require(not args and not kwargs, UNKNOWN_ARGUMENTS)
        require(block.upsample is None and block.downsample is None, "it resamples")
        bypass(layers["nonlinearity"], "SiLU")
        bypass_dropout(layers["dropout"])
        conv1, conv2 = bypass(layers["conv1"], "Conv2d"), bypass(layers["conv2"], "Conv2d")
        norm1, norm2 = group_norm(layers["norm1"]), group_norm(layers["norm2"])
        first = conv2d(conv1, x, norm=norm1, silu=True)
        shortcut = layers.get("conv_shortcut")
        if shortcut is not None:
            shortcut = conv2d(bypass(shortcut, "Conv2d"), x)

        conditioning = block.time_embedding_norm
        projection = layers.get("time_emb_proj")
        if projection is None:
            is_unconditioned = conditioning in ("default", "group")  # VAEs name it "group".
            require(temb is None and is_unconditioned, "its time embedding has no projection")
        elif conditioning == "default":
            first.sample_bias = self._project_time(ops, projection, temb, x)
        else:
            require(conditioning == "scale_shift", f"its time embedding is {conditioning!r}")
            scale, shift = self._project_time(ops, projection, temb, x).chunk(2, dim=1)
            norm2.weight = block.norm2.weight * (1 + scale)
            norm2.bias = block.norm2.bias * (1 + scale) + shift

        second = conv2d(conv2, ops.convolve(first), norm=norm2, silu=True)
        second.residual = x if shortcut is None else ops.convolve(shortcut)
        second.output_scale = 1 / block.output_scale_factor
        return ops.convolve(second)

    def _project_time(
        self, ops: OperatorRunner, projection: Any, temb: Tensor | None, x: Tensor
    ) -> Tensor:
        """Projects the time embedding to the block's channels, as a picture of one pixel."""
        if temb is None or temb.shape[:-1] not in ((1,), x.shape[:1]):
            raise UnfusableError("its time embedding is not one row a sample")
        if isinstance(projection, QuantizedLinear) or not ops.serves("convolution"):
            activated = temb if self.module.skip_time_act else functional.silu(temb)
            projected: Tensor = projection(activated)
            return projected
        weight, bias = weight_and_bias(bypass(projection, "Linear"))
        pixel = temb.view(*temb.shape, 1, 1)
        call = pointwise(weight, bias, pixel, silu=not self.module.skip_time_act)
        return ops.convolve(call).flatten(1)


class Upsample(Fusion):
    """Runs an Upsample2D as one convolution, which doubles its input as it reads it."""

    def fused(
        self, ops: OperatorRunner, x: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        block = self.module
        require(not args and not kwargs, UNKNOWN_ARGUMENTS)
        doubles = output_size is None or tuple(output_size) == tuple(2 * n for n in x.shape[2:])
        convolves = block.use_conv and not block.use_conv_transpose and block.norm is None
        require(
            convolves and block.interpolate and doubles, "it is not a doubling and a convolution"
        )
        layer = block.conv if block.name == "conv" else block.Conv2d_0
        return ops.convolve(conv2d(bypass(layer, "Conv2d"), x, upsample=True))


class Downsample(Fusion):
    """Runs a Downsample2D as one convolution, with no padded copy of its input."""

    def fused(self, ops: OperatorRunner, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block = self.module
        require(not args and not kwargs, UNKNOWN_ARGUMENTS)
        require(block.use_conv and block.norm is None, "it is not a plain convolution")
        call = conv2d(bypass(block.conv, "Conv2d"), x)
        if block.padding == 0:  # The stock block then pads the right and the bottom itself.
            call.padding = (0, 1, 0, 1)
        return ops.convolve(call)


class PixelAttention(AttentionFusion):
    """Runs self-attention over an image's pixels, with its projections as 1x1 convolutions."""

    def fused(self, ops: OperatorRunner, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block = self.module
        kwargs.pop("temb", None)  # Only a spatial norm reads it.
        require(all(value is None for value in (*args, *kwargs.values())), UNKNOWN_ARGUMENTS)
        processor_class = type(block.processor)
        if table_name(processor_class) != "AttnProcessor2_0":
            raise UnfusableError(f"its processor is {processor_class.__name__}")
        other_norms = (block.spatial_norm, block.norm_q, block.norm_k)
        require(all(norm is None for norm in other_norms), "it has more norms than a group norm")
        layers = children_of(block)
        to_out, dropout = layers["to_out"]
        bypass_dropout(dropout)
        norm = group_norm(layers["group_norm"])
        projections = [bypass(layers[name], "Linear") for name in ("to_q", "to_k", "to_v")]
        bypass(to_out, "Linear")

        weights, biases = zip(*map(weight_and_bias, projections), strict=True)
        require(len({weight.shape for weight in weights}) == 1, "its projections differ in size")
        require(len({bias is None for bias in biases}) == 1, "only some projections have a bias")
        bias = None if biases[0] is None else torch.cat(biases)
        projected = ops.convolve(pointwise(torch.cat(weights), bias, x, norm=norm))

        batch, _, height, width = x.shape
        tokens = projected.permute(0, 2, 3, 1).reshape(batch, height * width, 3, block.heads, -1)
        query, key, value = tokens.unbind(2)
        attended = routed_attention(self, AttentionRequest(query, key, value))
        image = attended.reshape(batch, height, width, -1).permute(0, 3, 1, 2)
        call = pointwise(*weight_and_bias(to_out), image)
        call.output_scale = 1 / block.rescale_output_factor
        call.residual = x if block.residual_connection else None
        return ops.convolve(call)
