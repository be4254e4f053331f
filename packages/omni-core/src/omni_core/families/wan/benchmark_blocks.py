"""Supplies two blocks of Wan 2.1 1.3B to the suite for blocks at their real widths."""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.bench.model_calls import ModelCall
from omni_core.bench.real_size.session import SeededModel

_HEAD_SIZE = 128

BLOCKS = SeededModel("Wan 1.3B, two blocks, 1,024 tokens and 512 of text", f"{__name__}:build")


def build(small: bool) -> ModelCall:
    """Returns the blocks, with inputs such as the rest of the model would give them."""
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

    heads, hidden, side, text_tokens = (1, 256, 8, 8) if small else (12, 8960, 32, 512)
    width = heads * _HEAD_SIZE
    blocks = [WanTransformerBlock(width, hidden, heads, cross_attn_norm=True) for _ in range(2)]
    tables = WanRotaryPosEmbed(_HEAD_SIZE, (1, 1, 1), 1024)(torch.empty(1, 1, 1, side, side))

    def call(blocks: Any, x: Tensor, text: Tensor, temb: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, text, temb, tables)
        return x

    inputs = (torch.randn(1, rows, width) for rows in (side * side, text_tokens, 6))
    return ModelCall(nn.ModuleList(blocks), call, *inputs)
