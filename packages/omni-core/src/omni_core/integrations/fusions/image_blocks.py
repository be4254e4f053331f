"""Fusions for the blocks of diffusers' image UNets and VAEs."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from omni_core.api import Convolution
from omni_core.integrations.fusions.base import (
    UNKNOWN_ARGUMENTS,
    Fusion,
    UnfusableError,
    bypass,
    bypass_dropout,
    conv2d,
    group_norm,
    pointwise,
    require,
    weight_and_bias,
)
from omni_core.integrations.operators import Operators
from omni_core.integrations.sdpa import AttentionScope, routed_attention
from omni_core.kernels.attention import AttentionRequest


class LoneConvolution(Fusion):
    """A convolution outside any fused block, or inside one that had to run unfused."""

    def fused(self, run: Operators, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = self.describe(x, *args, **kwargs)
        if run.only_torch(call):
            if self.role == "conv_in" and x.ndim == 4:  # Cheaper here than on its wide output.
                x = x.contiguous(memory_format=torch.channels_last)
            output: Tensor = self.stock(x, *args, **kwargs)
            return output.contiguous() if self.role == "conv_out" else output
        output = run.convolve(call)
        # Fused blocks pass channels-last tensors along. Any other caller gets torch's layout.
        if self.role in ("conv_in", "time_conv"):
            return output
        layouts = {suggest_memory_format(x), suggest_memory_format(call.weight)}
        plain = self.role == "conv_out" or layouts == {torch.contiguous_format}
        return output.contiguous() if plain else output

    def describe(self, x: Tensor) -> Convolution:
        return conv2d(self.module, x)


class ResnetBlock(Fusion):
    uses = ("convolution", "group_norm_silu")

    def fused(
        self, run: Operators, x: Tensor, temb: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        block, layers = self.module, self.module._modules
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

        kind, projection = block.time_embedding_norm, layers.get("time_emb_proj")
        if projection is None:  # VAEs name this kind "group".
            plain = temb is None and kind in ("default", "group")
            require(plain, "its time embedding has no projection")
        elif kind == "default":
            first.sample_bias = self._embed(run, projection, temb, x)
        else:
            require(kind == "scale_shift", f"its time embedding is {kind!r}")
            scale, shift = self._embed(run, projection, temb, x).chunk(2, dim=1)
            norm2.weight = block.norm2.weight * (1 + scale)
            norm2.bias = block.norm2.bias * (1 + scale) + shift

        second = conv2d(conv2, run.convolve(first), norm=norm2, silu=True)
        second.residual = x if shortcut is None else run.convolve(shortcut)
        second.output_scale = 1 / block.output_scale_factor
        return run.convolve(second)

    def _embed(self, run: Operators, projection: Any, temb: Tensor | None, x: Tensor) -> Tensor:
        if temb is None or temb.shape[:-1] not in ((1,), x.shape[:1]):
            raise UnfusableError("its time embedding is not one row a sample")
        weight, bias = weight_and_bias(bypass(projection, "Linear"))
        pixel, silu = temb.view(*temb.shape, 1, 1), not self.module.skip_time_act
        return run.convolve(pointwise(weight, bias, pixel, silu=silu)).flatten(1)


class Upsample(Fusion):
    def fused(
        self, run: Operators, x: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        block = self.module
        require(not args and not kwargs, UNKNOWN_ARGUMENTS)
        doubles = output_size is None or tuple(output_size) == tuple(2 * n for n in x.shape[2:])
        plain = block.use_conv and not block.use_conv_transpose and block.norm is None
        require(plain and block.interpolate and doubles, "it is not a doubling and a convolution")
        layer = block.conv if block.name == "conv" else block.Conv2d_0
        return run.convolve(conv2d(bypass(layer, "Conv2d"), x, upsample=True))


class Downsample(Fusion):
    def fused(self, run: Operators, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block = self.module
        require(not args and not kwargs, UNKNOWN_ARGUMENTS)
        require(block.use_conv and block.norm is None, "it is not a plain convolution")
        call = conv2d(bypass(block.conv, "Conv2d"), x)
        if block.padding == 0:
            call.padding = (0, 1, 0, 1)
        return run.convolve(call)


class PixelAttention(Fusion, AttentionScope):
    """Self-attention over an image's pixels, with its projections as 1x1 convolutions."""

    operator = "attention"

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return AttentionScope.forward(self, *args, **kwargs)

    def fused(self, run: Operators, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block = self.module
        kwargs.pop("temb", None)  # Only a spatial norm reads it.
        require(all(v is None for v in (*args, *kwargs.values())), UNKNOWN_ARGUMENTS)
        processor = type(block.processor)
        stock = processor.__name__ == "AttnProcessor2_0" and processor.__module__.startswith(
            "diffusers."
        )
        require(stock, f"its processor is {processor.__name__}")
        extras = (block.spatial_norm, block.norm_q, block.norm_k)
        require(all(extra is None for extra in extras), "it has more norms than a group norm")
        layers = block._modules
        out, dropout = layers["to_out"]
        bypass_dropout(dropout)
        norm = group_norm(layers["group_norm"])
        inputs = [bypass(layers[name], "Linear") for name in ("to_q", "to_k", "to_v")]
        bypass(out, "Linear")

        weights, biases = zip(*map(weight_and_bias, inputs), strict=True)
        require(len({weight.shape for weight in weights}) == 1, "its projections differ in size")
        require(len({bias is None for bias in biases}) == 1, "only some projections have a bias")
        bias = None if biases[0] is None else torch.cat(biases)
        projected = run.convolve(pointwise(torch.cat(weights), bias, x, norm=norm))

        batch, _, height, width = x.shape
        tokens = projected.permute(0, 2, 3, 1).reshape(batch, height * width, 3, block.heads, -1)
        query, key, value = tokens.unbind(2)
        attended = routed_attention(self, AttentionRequest(query, key, value))
        image = attended.reshape(batch, height, width, -1).permute(0, 3, 1, 2)
        call = pointwise(*weight_and_bias(out), image, output_scale=1 / block.rescale_output_factor)
        call.residual = x if block.residual_connection else None
        return run.convolve(call)
