"""Fuses the blocks and the RoPE of Qwen-Image, and its VAE, which has the design of Wan's."""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.families.wan.fusions_vae import CausalConvolution, CausalResidualBlock, FrameResample
from omni_core.integrations.fusions.base import PatchChildren, require
from omni_core.integrations.fusions.branches import attend, feed_forward
from omni_core.integrations.fusions.common_blocks import ProductFusion, clip_float16, modulated
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.fusions.transformer_blocks import require_tokens
from omni_core.integrations.operators import OperatorRunner

_PROCESSORS = ("QwenDoubleStreamAttnProcessor2_0",)


class QwenImageBlock(ProductFusion):
    """Fuses the norms, the modulation and the gated residuals of a QwenImageTransformerBlock."""

    feed_forward_name = "img_mlp"

    def fused(
        self,
        ops: OperatorRunner,
        x: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        modulate_index: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        block, text = self.module, encoder_hidden_states
        require_tokens(x)
        require_tokens(text)
        require(temb.ndim == 2, "its time embedding is not one row a sample")
        table = block.img_mod(temb)[:, None]
        if modulate_index is not None:  # The tokens of an input picture have a timestep of zero.
            table = torch.where(modulate_index[..., None] == 0, *table.chunk(2))
        values = table.chunk(6, dim=2)
        text_temb = temb.chunk(2)[0] if block.zero_cond_t else temb
        text_values = block.txt_mod(text_temb)[:, None].chunk(6, dim=2)

        def run(tokens: Tensor, text: Tensor) -> Any:
            return block.attn(
                hidden_states=tokens,
                encoder_hidden_states=text,
                encoder_hidden_states_mask=encoder_hidden_states_mask,
                image_rotary_emb=image_rotary_emb,
                **joint_attention_kwargs or {},
            )

        branches = [
            modulated(x, block.img_norm1, *values[:3]),
            modulated(text, block.txt_norm1, *text_values[:3]),
        ]
        x, text = attend(ops, block.attn, _PROCESSORS, branches, run)
        x = feed_forward(ops, block.img_mlp, modulated(x, block.img_norm2, *values[3:]))
        text = feed_forward(ops, block.txt_mlp, modulated(text, block.txt_norm2, *text_values[3:]))
        return clip_float16(text), clip_float16(x)


class _ResidualBlock(CausalResidualBlock):
    convolution_class = "QwenImageCausalConv3d"
    norm_class = "QwenImageRMS_norm"


class _FrameResample(FrameResample):
    upsample_class = "QwenImageUpsample"


def _read_tables(angles: tuple[Tensor, Tensor], text: Tensor | None) -> StreamTables:
    """Reads a complex number for each pair of channels: the picture's, and then the text's."""
    image_tables, text_tables = (
        RotaryTables.from_pairs(stream.real[None], stream.imag[None]) for stream in angles
    )
    return image_tables, text_tables


FUSIONS = {
    "QwenImageTransformerBlock": QwenImageBlock,
    "QwenDoubleStreamAttnProcessor2_0": RotaryReader(
        "image_rotary_emb", _read_tables, padding_argument="encoder_hidden_states_mask"
    ),
    "QwenImageCausalConv3d": CausalConvolution,
    "QwenImageResidualBlock": _ResidualBlock,
    "QwenImageResample": PatchChildren(nn.Sequential, _FrameResample),
}
