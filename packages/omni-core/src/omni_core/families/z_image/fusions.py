"""Fuses the blocks and the RoPE of Z-Image."""

from typing import Any

from torch import Tensor

from omni_core.integrations.fusions.base import require
from omni_core.integrations.fusions.branches import Branch, attend, feed_forward
from omni_core.integrations.fusions.common_blocks import ProductFusion
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner

_PROCESSORS = ("ZSingleStreamAttnProcessor",)


class ZImageBlock(ProductFusion):
    """Fuses the way into each branch. A norm stands between its last product and its residual."""

    feed_forward_name = "feed_forward"

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        attn_mask: Tensor | None,
        freqs_cis: Tensor,
        adaln_input: Tensor | None = None,
        noise_mask: Tensor | None = None,
        adaln_noisy: Tensor | None = None,
        adaln_clean: Tensor | None = None,
    ) -> Tensor:
        block = self.module
        require_tokens(x)
        scale = gate = ffn_scale = ffn_gate = None
        if block.modulation:
            require(noise_mask is None, "its tokens have different timesteps")
            values = block.adaLN_modulation(adaln_input)[:, None].chunk(4, dim=2)
            scale, ffn_scale = 1 + values[0], 1 + values[2]
            gate, ffn_gate = values[1].tanh(), values[3].tanh()

        def run(tokens: Tensor) -> Any:
            return block.attention(tokens, attention_mask=attn_mask, freqs_cis=freqs_cis)

        branch = Branch(x, block.attention_norm1, scale, adds_residual=False)
        (update,) = attend(ops, block.attention, _PROCESSORS, [branch], run)
        x = Branch(x, gate=gate).output(ops, block.attention_norm2(update))
        branch = Branch(x, block.ffn_norm1, ffn_scale, adds_residual=False)
        update = feed_forward(ops, block.feed_forward, branch)
        return Branch(x, gate=ffn_gate).output(ops, block.ffn_norm2(update))


def _read_tables(angles: Tensor, text: Tensor | None) -> StreamTables:
    """Reads a complex number for each pair of channels."""
    return RotaryTables.from_pairs(angles.real, angles.imag), None


FUSIONS = {
    "ZImageTransformerBlock": ZImageBlock,
    "ZSingleStreamAttnProcessor": RotaryReader("freqs_cis", _read_tables),
}
