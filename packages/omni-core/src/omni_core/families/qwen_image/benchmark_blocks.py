"""Supplies a block of Qwen-Image to the suite for blocks at their real widths."""

from typing import Any

import torch
from torch import Tensor

from omni_core.bench.model_calls import ModelCall
from omni_core.bench.real_size.session import SeededModel

_HEAD_SIZE = 128

BLOCKS = SeededModel("Qwen-Image, one block, 1,024 tokens and 128 of text", f"{__name__}:build")


def build(small: bool) -> ModelCall:
    """Returns the block, with inputs such as the rest of the model would give it."""
    from diffusers.models.transformers import transformer_qwenimage as qwen

    heads, side, text_tokens = (1, 8, 8) if small else (24, 32, 128)
    width = heads * _HEAD_SIZE
    block = qwen.QwenImageTransformerBlock(width, heads, _HEAD_SIZE)
    rope = qwen.QwenEmbedRope(10000, [16, 56, 56], scale_rope=True)
    tables = rope([(1, side, side)], max_txt_seq_len=text_tokens, device=torch.device("cpu"))
    pairs = [
        torch.view_as_real(table) for table in tables
    ]  # A converter takes no complex constant.

    def call(block: Any, x: Tensor, text: Tensor, temb: Tensor) -> Tensor:
        angles = tuple(map(torch.view_as_complex, pairs))
        return torch.cat(block(x, text, None, temb, angles), dim=1)

    x, text = torch.randn(1, side * side, width), torch.randn(1, text_tokens, width)
    return ModelCall(block, call, x, text, torch.randn(1, width))
