"""Fuses the blocks of Wan's transformer, and lists them with those of its VAE."""

from typing import Any

from torch import Tensor, nn

from omni_core.families.wan.fusions_vae import CausalConvolution, CausalResidualBlock, FrameResample
from omni_core.integrations.fusions.base import PatchChildren, require
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.fusions.transformer_blocks import (
    ScaledResidualFusion,
    add_scaled,
    require_tokens,
)
from omni_core.integrations.operators import OperatorRunner


class WanBlock(ScaledResidualFusion):
    """Fuses the modulation and the gated residuals of a WanTransformerBlock."""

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

        def modulated(norm: Any, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return add_scaled(ops, shift, norm(x.float()), 1 + scale, x.dtype)

        update = block.attn1(modulated(block.norm1, x, shift, scale), None, None, rotary_emb)
        x = add_scaled(ops, x, update, gate, x.dtype)
        x = x + block.attn2(block.norm2(x.float()).type_as(x), encoder_hidden_states, None, None)
        update = block.ffn(modulated(block.norm3, x, ffn_shift, ffn_scale))
        return add_scaled(ops, x, update, ffn_gate, x.dtype)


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
