"""Fuses the transformer blocks and feed-forward layers that many of diffusers' models share."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from omni_core.integrations.fusions.base import (
    UNKNOWN_ARGUMENTS,
    Fusion,
    bypass,
    conv2d,
    group_norm,
    require,
)
from omni_core.integrations.fusions.branches import (
    Branch,
    attend,
    feed_forward,
    fused_feed_forward,
    fuses_feed_forward,
)
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner
from omni_core.internals.diffusers_models import chunks_feed_forward
from omni_core.internals.torch_modules import children_of

_PLAIN_PROCESSORS = ("AttnProcessor2_0",)
_FLOAT16_MAX = 65504


class ProductFusion(Fusion):
    """The base of the fusions that put a block's work into its linear layers' products."""

    operator = "linear_fusion"
    uses = ("linear_fusion",)
    quiet = True
    remembers_unserved = True
    feed_forward_name: ClassVar[str] = "ff"
    """The `FeedForward` whose kernel decides whether the block is fused."""

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        return fuses_feed_forward(children_of(self.module)[self.feed_forward_name], x)


class ScaledProductFusion(ProductFusion):
    """A `ProductFusion` that also pays where only its modulation and its gates have a kernel."""

    remembers_unserved = False

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        return super().is_served(ops, x) or ops.serves_any(("scaled_residual",))


class FeedForwardLayer(ProductFusion):
    """Fuses the activation of a `FeedForward` that no fused block has taken over."""

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        return fuses_feed_forward(self.module, x)

    def fused(self, ops: OperatorRunner, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        require(not args and not kwargs, UNKNOWN_ARGUMENTS)
        return fused_feed_forward(ops, self.module, Branch(x, adds_residual=False))


class BasicBlock(ProductFusion):
    """Fuses a BasicTransformerBlock that has plain LayerNorms, as those of UNets do."""

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        timestep: Any = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        class_labels: Any = None,
        added_cond_kwargs: Any = None,
    ) -> Tensor:
        block = self.module
        require_tokens(x)
        is_plain = block.norm_type == "layer_norm" and block.pos_embed is None
        require(is_plain, "its norms are adaptive, or it embeds positions")
        require(not chunks_feed_forward(block), "its feed-forward layer runs in chunks")
        options = cross_attention_kwargs or {}
        require(not options.keys() & {"gligen", "scale"}, UNKNOWN_ARGUMENTS)

        def attended(attention: Any, branch: Branch, context: Any, mask: Any) -> Any:
            def run(tokens: Tensor) -> Any:
                return attention(
                    tokens, encoder_hidden_states=context, attention_mask=mask, **options
                )

            return attend(ops, attention, _PLAIN_PROCESSORS, [branch], run, context)[0]

        text = encoder_hidden_states
        first_context = text if block.only_cross_attention else None
        x = attended(block.attn1, Branch(x, block.norm1), first_context, attention_mask)
        if block.attn2 is not None:
            x = attended(block.attn2, Branch(x, block.norm2), text, encoder_attention_mask)
        return feed_forward(ops, block.ff, Branch(x, block.norm3))


class SpatialTransformer(Fusion):
    """Keeps a UNet's Transformer2DModel channels-last, in which its pixels are tokens already."""

    quiet = True

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor | None = None,
        timestep: Any = None,
        added_cond_kwargs: Any = None,
        class_labels: Any = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        attention_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        return_dict: bool = True,
    ) -> tuple[Tensor]:
        model = self.module
        require(model.is_input_continuous and x.ndim == 4, "its input is not a batch of pictures")
        masks = (attention_mask, encoder_attention_mask)
        # A UNet has turned its masks into biases, which have three dimensions.
        is_from_unet = not return_dict and all(mask is None or mask.ndim != 2 for mask in masks)
        require(is_from_unet, UNKNOWN_ARGUMENTS)
        if model.use_linear_projection:
            tokens = model.proj_in(_as_tokens(model.norm(x)))
        else:
            bypass(model.proj_out, "Conv2d")
            first = conv2d(bypass(model.proj_in, "Conv2d"), x, norm=group_norm(model.norm))
            tokens = _as_tokens(ops.convolve(first))
        for block in model.transformer_blocks:
            tokens = block(
                tokens,
                attention_mask=attention_mask,
                encoder_hidden_states=encoder_hidden_states,
                encoder_attention_mask=encoder_attention_mask,
                timestep=timestep,
                cross_attention_kwargs=cross_attention_kwargs,
                class_labels=class_labels,
            )
        # Under pipeline parallelism, this is also what fetches the tokens from another rank.
        pixels = tokens.reshape(len(x), *x.shape[2:], -1)
        if model.use_linear_projection:
            return (model.proj_out(pixels).permute(0, 3, 1, 2) + x,)
        return (ops.convolve(conv2d(model.proj_out, pixels.permute(0, 3, 1, 2), residual=x)),)


def _as_tokens(picture: Tensor) -> Tensor:
    return picture.permute(0, 2, 3, 1).flatten(1, 2)


def modulation(layer: Any, class_name: str, temb: Tensor, parts: int) -> tuple[Tensor, ...]:
    """Returns what an adaptive norm makes of the time embedding, each as [batch, 1, width]."""
    bypass(layer, class_name)
    require(getattr(layer, "emb", None) is None, "its norm embeds the timestep itself")
    require(temb.ndim == 2, "its time embedding is not one row a sample")
    values: Tensor = layer.linear(layer.silu(temb))
    return values[:, None].chunk(parts, dim=2)


def modulated(x: Tensor, norm: Any, shift: Tensor, scale: Tensor, gate: Tensor) -> Branch:
    """Returns the branch of a diffusion transformer, whose scale is given as an offset from 1."""
    return Branch(x, norm, 1 + scale, shift, gate)


def clip_float16(x: Tensor) -> Tensor:
    """Returns a block's output with any float16 infinities clipped, as the stock blocks do."""
    return x.clip(-_FLOAT16_MAX, _FLOAT16_MAX) if x.dtype is torch.float16 else x
