"""Fuses the blocks of Wan's transformer, and lists them with those of its VAE."""

from typing import Any

from torch import Tensor, nn

from omni_core.families.wan.fusions_vae import CausalConvolution, CausalResidualBlock, FrameResample
from omni_core.integrations.fusions.base import PatchChildren, require
from omni_core.integrations.fusions.branches import Branch, attend, feed_forward
from omni_core.integrations.fusions.common_blocks import ScaledProductFusion
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner

_PROCESSORS = ("WanAttnProcessor",)


class WanBlock(ScaledProductFusion):
    """Fuses the norms, the modulation and the gated residuals of a WanTransformerBlock."""

    feed_forward_name = "ffn"

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: Any,
    ) -> Tensor:
        block = self.module
        require_tokens(x)
        temb_by_token = temb if temb.ndim == 4 else temb[:, None]
        modulation = block.scale_shift_table + temb_by_token.float()
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation.unbind(2)
        text = encoder_hidden_states

        def self_attention(tokens: Tensor) -> Any:
            return block.attn1(tokens, None, None, rotary_emb)

        def cross_attention(tokens: Tensor) -> Any:
            return block.attn2(tokens, text, None, None)

        branch = Branch(x, block.norm1, 1 + scale, shift, gate, in_float32=True)
        (x,) = attend(ops, block.attn1, _PROCESSORS, [branch], self_attention)
        branch = Branch(x, block.norm2, in_float32=True)
        (x,) = attend(ops, block.attn2, _PROCESSORS, [branch], cross_attention, context=text)
        branch = Branch(x, block.norm3, 1 + ffn_scale, ffn_shift, ffn_gate, in_float32=True)
        return feed_forward(ops, block.ffn, branch)


def _read_tables(cos_and_sin: tuple[Tensor, Tensor], text: Tensor | None) -> StreamTables:
    """Reads tables of [batch, tokens, 1, channels], as the stock processor does."""
    cos, sin = cos_and_sin
    require(text is None and cos.shape[2:3] == (1,), "it is not plain self-attention")
    return RotaryTables.from_pairs(cos[:, :, 0, 0::2], sin[:, :, 0, 1::2]), None


FUSIONS = {
    "WanTransformerBlock": WanBlock,
    "WanAttnProcessor": RotaryReader("rotary_emb", _read_tables, norms_each_head=False),
    "WanCausalConv3d": CausalConvolution,
    "WanResidualBlock": CausalResidualBlock,
    "WanResample": PatchChildren(nn.Sequential, FrameResample),
}
