"""Fuses the blocks of MiniMax-H3's transformer, and of the transformer that decodes its video."""

from typing import Any

from torch import Tensor

from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions.base import AttentionFusion, bypass, require
from omni_core.integrations.fusions.branches import Branch, attend, feed_forward
from omni_core.integrations.fusions.common_blocks import ScaledProductFusion
from omni_core.integrations.fusions.layers import rms_norm
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.fusions.transformer_blocks import (
    ScaledResidualFusion,
    add_scaled,
    require_tokens,
)
from omni_core.integrations.graph_replay import GraphReplay
from omni_core.integrations.operators import OperatorRunner
from omni_core.internals.attention_interface import dispatch_attention
from omni_core.kernels.limits import autocast_dtype


class H3Block(ScaledProductFusion):
    """Fuses the modulation and the gated residuals of the denoiser's block."""

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        temb: Tensor,
        adaln_indices: Tensor,
        rotary_emb: Any,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        block = self.module
        require_tokens(x)
        # Each is a table, of which `adaln_indices` picks a row for each token.
        shift, scale, gate, ff_shift, ff_scale, ff_gate = block.adaln_proj(temb)

        def branch(x: Tensor, norm: Any, shift: Tensor, scale: Tensor, gate: Tensor) -> Branch:
            rows = adaln_indices
            return Branch(x, norm, (1.0 + scale)[rows], shift[rows], gate[rows])

        def run(tokens: Tensor) -> Any:
            return block.attn(tokens, rotary_emb, attention_mask)

        first = branch(x, block.norm1, shift, scale, gate)
        (x,) = attend(ops, block.attn, ("MiniMaxH3AttnProcessor",), [first], run)
        return feed_forward(ops, block.ff, branch(x, block.norm2, ff_shift, ff_scale, ff_gate))


class H3DecoderBlock(ScaledResidualFusion):
    """Fuses the norms and the scaled residuals of the video decoder's block."""

    def fused(self, ops: OperatorRunner, x: Tensor, rotary_emb: Any = None) -> Tensor:
        block = self.module
        require_tokens(x)
        norm1, norm2 = bypass(block.norm1, "RMSNorm"), bypass(block.norm2, "RMSNorm")
        # The norms write the dtype in which the projections will read them.
        dtype = autocast_dtype(bypass(block.attn.to_q, "Linear").weight)
        # Both calls are made now, since making one may still give up on fusing.
        attention_norm, ff_norm = rms_norm(norm1, x, dtype), rms_norm(norm2, x, dtype)
        x = add_scaled(ops, x, block.attn(ops.apply(attention_norm), rotary_emb), block.scale1)
        ff_norm.input = x
        return add_scaled(ops, x, block.ff(ops.apply(ff_norm)), block.scale2)


class H3DecoderAttention(AttentionFusion):
    """Restates the video decoder's attention, which copies queries and keys to float32 and back."""

    uses = ("rope",)

    def fused(self, ops: OperatorRunner, x: Tensor, rotary_emb: Any = None) -> Any:
        block = self.module
        has_stock_processor = table_name(type(block.processor)) == "MiniMaxH3VideoAttnProcessor"
        require(
            has_stock_processor and rotary_emb is not None,
            "it has another processor, or no rotary tables",
        )
        norm_q, norm_k = bypass(block.norm_q, "RMSNorm"), bypass(block.norm_k, "RMSNorm")
        tables = RotaryTables(rotary_emb[0].squeeze(2), rotary_emb[1].squeeze(2), interleaved=False)
        tables.require_fit(x, block.dim_head)
        query, key, value = (
            projection(x).unflatten(2, (block.heads, block.dim_head))
            for projection in (block.to_q, block.to_k, block.to_v)
        )
        query = ops.apply(tables.rope(query, norm_q))
        key = ops.apply(tables.rope(key, norm_k))
        attended = self.run_routed(dispatch_attention, block.processor, query, key, value)
        return block.to_out[0](attended.flatten(2))


def _read_tables(cos_and_sin: tuple[Tensor, Tensor], text: Tensor | None) -> StreamTables:
    """Reads tables of [tokens, channels], which all samples share."""
    return RotaryTables(cos_and_sin[0][None], cos_and_sin[1][None], interleaved=False), None


FUSIONS = {
    "MiniMaxH3TransformerBlock": H3Block,
    "MiniMaxH3AttnProcessor": RotaryReader("rotary_emb", _read_tables),
    "MiniMaxH3VideoTransformerBlock": H3DecoderBlock,
    "MiniMaxH3VideoAttention": H3DecoderAttention,
    "MiniMaxH3VideoViTDecoder3d": GraphReplay,
}
