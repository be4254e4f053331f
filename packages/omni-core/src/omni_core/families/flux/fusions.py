"""Fuses the blocks of Flux, the RoPE of Flux and Flux 2, and the SwiGLU of Flux 2."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import SwiGlu
from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions.base import UnfusableError, bypass, require
from omni_core.integrations.fusions.branches import attend, feed_forward, gelu_named
from omni_core.integrations.fusions.common_blocks import (
    ProductFusion,
    clip_float16,
    modulated,
    modulation,
)
from omni_core.integrations.fusions.layers import SwiGluFusion
from omni_core.integrations.fusions.processors import (
    attend_unmasked,
    is_token_batch,
    may_restate,
    project_output,
)
from omni_core.integrations.fusions.products import last_layer_of, product, projection_of, takes
from omni_core.integrations.fusions.rotary import (
    RotaryAttention,
    RotaryReader,
    RotaryTables,
    Rotation,
    StreamTables,
)
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner
from omni_core.internals.attention_interface import dispatches_to_sdpa
from omni_core.internals.torch_modules import children_of
from omni_core.weights.memory.heap import short_lived_like

_PROCESSORS = ("FluxAttnProcessor",)


class DoubleStreamBlock(ProductFusion):
    """Fuses a FluxTransformerBlock, in which the picture and the text have their own weights."""

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        block, text = self.module, encoder_hidden_states
        require_tokens(x)
        require_tokens(text)
        processor_class = type(block.attn.processor)
        if table_name(processor_class) not in _PROCESSORS:  # An IP-Adapter's has a third output.
            raise UnfusableError(f"its attention processor is {processor_class.__name__}")
        values = modulation(block.norm1, "AdaLayerNormZero", temb, 6)
        text_values = modulation(block.norm1_context, "AdaLayerNormZero", temb, 6)

        def run(tokens: Tensor, text: Tensor) -> Any:
            return block.attn(
                hidden_states=tokens,
                encoder_hidden_states=text,
                image_rotary_emb=image_rotary_emb,
                **joint_attention_kwargs or {},
            )

        branches = [
            modulated(x, block.norm1.norm, *values[:3]),
            modulated(text, block.norm1_context.norm, *text_values[:3]),
        ]
        x, text = attend(ops, block.attn, _PROCESSORS, branches, run)
        x = feed_forward(ops, block.ff, modulated(x, block.norm2, *values[3:]))
        text_branch = modulated(text, block.norm2_context, *text_values[3:])
        return clip_float16(feed_forward(ops, block.ff_context, text_branch)), x


class SingleStreamBlock(ProductFusion):
    """Fuses a FluxSingleTransformerBlock, whose attention and MLP share their last product."""

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        return takes(self.module.proj_mlp, x, "gelu_tanh")

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        block, text_length = self.module, encoder_hidden_states.shape[1]
        require_tokens(x)
        x = torch.cat([encoder_hidden_states, x], dim=1)
        widening = projection_of(ops, block.proj_mlp, x)
        last = last_layer_of(ops, block.proj_out, x)
        activation = gelu_named(bypass(block.act_mlp, "GELU").approximate)
        values = modulation(block.norm, "AdaLayerNormZeroSingle", temb, 3)
        branch = modulated(x, block.norm.norm, *values)
        norm = branch.input_norm()

        def run(tokens: Tensor) -> Any:
            options = joint_attention_kwargs or {}
            return block.attn(hidden_states=tokens, image_rotary_emb=image_rotary_emb, **options)

        attention_branch = replace(branch, adds_residual=False)
        (attended,) = attend(ops, block.attn, _PROCESSORS, [attention_branch], run)
        hidden = product(ops, x, [widening], norm=norm, activation=activation)
        x = clip_float16(branch.last_product(ops, last, _side_by_side(attended, hidden)))
        return x[:, :text_length], x[:, text_length:]


def _side_by_side(attended: Tensor, hidden: Tensor) -> Tensor:
    """Joins them along the width. On a CPU, a page fault for each 4 KiB would cost the most."""
    if not hidden.is_cpu or attended.requires_grad or hidden.requires_grad:
        return torch.cat([attended, hidden], dim=2)
    shape = (*hidden.shape[:2], attended.shape[2] + hidden.shape[2])
    joined = short_lived_like(torch.empty(shape, device="meta"), hidden.dtype)
    return torch.cat([attended, hidden], dim=2, out=joined)


class FluxJointAttention(RotaryAttention):
    """Restates Flux's attention where it has no mask, so that no function mode need watch it."""

    def run_rotated(
        self, rotations: dict[nn.Module, Rotation], x: Tensor, arguments: dict[str, Any]
    ) -> Any:
        if not self._is_plain(x, arguments):
            return super().run_rotated(rotations, x, arguments)
        layers, text = children_of(self.module), arguments.get("encoder_hidden_states")
        head_shape = (-1, self.module.head_dim)

        def project(tokens: Tensor, name: str, norm_name: str | None = None) -> Tensor:
            by_head = torch.unflatten(layers[name](tokens), 2, head_shape)
            if norm_name is None:
                return by_head
            norm = layers[norm_name]
            return rotations[norm].apply(by_head, norm)

        query, key = project(x, "to_q", "norm_q"), project(x, "to_k", "norm_k")
        value = project(x, "to_v")
        if text is None:
            return attend_unmasked(self, query, key, value)
        query = torch.cat([project(text, "add_q_proj", "norm_added_q"), query], dim=1)
        key = torch.cat([project(text, "add_k_proj", "norm_added_k"), key], dim=1)
        value = torch.cat([project(text, "add_v_proj"), value], dim=1)
        attended = attend_unmasked(self, query, key, value)
        text, x = attended.split_with_sizes([text.shape[1], x.shape[1]], dim=1)
        x = project_output(layers["to_out"], x.contiguous())
        return x, layers["to_add_out"](text.contiguous())

    def _is_plain(self, x: Tensor, arguments: dict[str, Any]) -> bool:
        block, text = self.module, arguments.get("encoder_hidden_states")
        return (
            arguments.keys() <= {"encoder_hidden_states", "attention_mask"}
            and arguments.get("attention_mask") is None
            and may_restate(self, "FluxAttnProcessor")
            and dispatches_to_sdpa(block.processor)
            and not block.fused_projections
            and (text is None) == (block.added_kv_proj_dim is None)
            and is_token_batch(x)
            and (text is None or is_token_batch(text))
        )


class Flux2SwiGlu(SwiGluFusion):
    """Fuses a SwiGLU whose input is the gate and then the value, side by side."""

    def fused(self, ops: OperatorRunner, x: Tensor) -> Tensor:
        bypass(self.module.gate_fn, "SiLU")
        require(x.numel() and x.shape[-1] % 2 == 0, "its input has no two halves")
        gate, value = x.chunk(2, dim=-1)
        return ops.apply(SwiGlu(input=value, gate=gate))


def _read_tables(cos_and_sin: tuple[Tensor, Tensor], text: Tensor | None) -> StreamTables:
    """Reads tables that cover the text's tokens and then the picture's."""
    cos, sin = cos_and_sin
    if text is None:  # A single-stream block has joined them already.
        return RotaryTables(cos[None], sin[None], interleaved=True), None
    length = text.shape[1]
    picture_tables = RotaryTables(cos[None, length:], sin[None, length:], interleaved=True)
    return picture_tables, RotaryTables(cos[None, :length], sin[None, :length], interleaved=True)


_ROTARY = RotaryReader("image_rotary_emb", _read_tables)

FUSIONS = {
    "FluxTransformerBlock": DoubleStreamBlock,
    "FluxSingleTransformerBlock": SingleStreamBlock,
    "FluxAttention": FluxJointAttention,
    "FluxAttnProcessor": _ROTARY,
    "Flux2AttnProcessor": _ROTARY,
    "Flux2ParallelSelfAttnProcessor": _ROTARY,
    "Flux2SwiGLU": Flux2SwiGlu,
}
