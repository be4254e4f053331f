"""Supplies one of each of Flux's two blocks to the suite for blocks at their real widths."""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.bench.model_calls import ModelCall
from omni_core.bench.real_size.session import SeededModel

_HEAD_SIZE = 128

BLOCKS = SeededModel(
    "Flux, a double and a single block, 1,024 tokens and 256 of text", f"{__name__}:build"
)


def build(small: bool) -> ModelCall:
    """Returns the blocks, with inputs such as the rest of the model would give them."""
    from diffusers.models.transformers import transformer_flux as flux

    heads, side, text_tokens = (1, 8, 8) if small else (24, 32, 256)
    width = heads * _HEAD_SIZE
    kinds = (flux.FluxTransformerBlock, flux.FluxSingleTransformerBlock)
    blocks = [kind(width, heads, _HEAD_SIZE) for kind in kinds]
    positions = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    positions = torch.cat([torch.zeros(text_tokens, 3), positions])
    tables = flux.FluxPosEmbed(10000, [16, 56, 56])(positions)

    def call(blocks: Any, x: Tensor, text: Tensor, temb: Tensor) -> Tensor:
        for block in blocks:
            text, x = block(x, text, temb, tables)
        return torch.cat([text, x], dim=1)

    x, text = torch.randn(1, side * side, width), torch.randn(1, text_tokens, width)
    return ModelCall(nn.ModuleList(blocks), call, x, text, torch.randn(1, width))
