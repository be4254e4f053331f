"""Fuses the blocks of Helios's transformer. Its VAE is Wan's, whose family fuses that."""

from typing import Any

import torch
from torch import Tensor

from omni_core.integrations.fusions.base import require
from omni_core.integrations.fusions.branches import Branch, attend, feed_forward
from omni_core.integrations.fusions.common_blocks import ScaledProductFusion
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner

_PROCESSORS = ("HeliosAttnProcessor",)


class HeliosBlock(ScaledProductFusion):
    """Fuses the norms, the modulation and the gated residuals of a HeliosTransformerBlock."""

    feed_forward_name = "ffn"

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: Tensor,
        original_context_length: int,
    ) -> Tensor:
        block = self.module
        require_tokens(x)
        temb_by_token = temb if temb.ndim == 4 else temb[:, None]
        text = encoder_hidden_states

        def modulation(first: int) -> tuple[Tensor, Tensor, Tensor]:
            """Returns a scale, a shift and a gate. Each token has its own, so they are large."""
            table = block.scale_shift_table.float()
            shift, scale, gate = (
                table[:, row] + temb_by_token[:, :, row] for row in range(first, first + 3)
            )
            return scale.add_(1), shift, gate

        def self_attention(tokens: Tensor) -> Any:
            return block.attn1(tokens, None, None, rotary_emb, original_context_length)

        def cross_attention(tokens: Tensor) -> Any:
            return block.attn2(tokens, text, None, None, original_context_length)

        branch = Branch(x, block.norm1, *modulation(0), in_float32=True)
        (x,) = attend(ops, block.attn1, _PROCESSORS, [branch], self_attention)

        # The history comes first, and does not read the prompt.
        history = x.shape[1] - original_context_length if block.guidance_cross_attn else 0
        branch = Branch(x[:, history:], block.norm2, in_float32=True)
        (chunk,) = attend(ops, block.attn2, _PROCESSORS, [branch], cross_attention, context=text)
        x = torch.cat([x[:, :history], chunk], dim=1)

        branch = Branch(x, block.norm3, *modulation(3), in_float32=True)
        return feed_forward(ops, block.ffn, branch)


def _read_tables(tables: Tensor, text: Tensor | None) -> StreamTables:
    """Reads [batch, tokens, cosines and then sines], as the stock processor does."""
    require(text is None and tables.ndim == 3, "it is not plain self-attention")
    cos, sin = tables.chunk(2, dim=-1)
    return RotaryTables.from_pairs(cos[..., 0::2], sin[..., 1::2]), None


FUSIONS = {
    "HeliosTransformerBlock": HeliosBlock,
    "HeliosAttnProcessor": RotaryReader("rotary_emb", _read_tables, norms_each_head=False),
}
