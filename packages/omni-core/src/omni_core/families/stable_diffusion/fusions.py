"""Fuses the blocks of Stable Diffusion 3. Those of the UNets need only the core's own fusions."""

from typing import Any

from torch import Tensor

from omni_core.integrations.fusions.base import require
from omni_core.integrations.fusions.branches import Branch, attend, feed_forward
from omni_core.integrations.fusions.common_blocks import ProductFusion, modulated, modulation
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner
from omni_core.internals.diffusers_models import chunks_feed_forward

_PROCESSORS = ("JointAttnProcessor2_0",)


class JointBlock(ProductFusion):
    """Fuses a JointTransformerBlock, with the second attention of Stable Diffusion 3.5."""

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        block, text = self.module, encoder_hidden_states
        require_tokens(x)
        require_tokens(text)
        require(not chunks_feed_forward(block), "its feed-forward layers run in chunks")
        options = joint_attention_kwargs or {}
        if block.use_dual_attention:
            values = modulation(block.norm1, "SD35AdaLayerNormZeroX", temb, 9)
        else:
            values = modulation(block.norm1, "AdaLayerNormZero", temb, 6)
        if block.context_pre_only:  # The last block's text only informs the picture.
            text_branch = Branch(block.norm1_context(text, temb), adds_residual=False)
        else:
            text_values = modulation(block.norm1_context, "AdaLayerNormZero", temb, 6)
            text_branch = modulated(text, block.norm1_context.norm, *text_values[:3])

        def joint(tokens: Tensor, text: Tensor) -> Any:
            return block.attn(hidden_states=tokens, encoder_hidden_states=text, **options)

        branches = [modulated(x, block.norm1.norm, *values[:3]), text_branch]
        attended, text = attend(ops, block.attn, _PROCESSORS, branches, joint)
        if block.use_dual_attention:  # It reads the block's input, and adds to the result so far.
            shift, scale, gate = values[6:]
            second = Branch(x, block.norm1.norm, 1 + scale, shift, adds_residual=False)

            def alone(tokens: Tensor) -> Any:
                return block.attn2(hidden_states=tokens, **options)

            (update,) = attend(ops, block.attn2, _PROCESSORS, [second], alone)
            attended = attended.addcmul(gate, update)
        x = feed_forward(ops, block.ff, modulated(attended, block.norm2, *values[3:6]))
        if block.context_pre_only:
            return None, x
        text_branch = modulated(text, block.norm2_context, *text_values[3:])
        return feed_forward(ops, block.ff_context, text_branch), x


FUSIONS = {"JointTransformerBlock": JointBlock}
