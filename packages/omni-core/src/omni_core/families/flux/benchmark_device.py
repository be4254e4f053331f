"""Supplies Flux's transformer to the suite for real widths on an accelerator."""

from functools import partial
from typing import Any

import torch

from omni_core.bench.device import DeviceSetup
from omni_core.bench.device_blocks import DenoiserWorkload


def _build(pixels: int, setup: DeviceSetup) -> tuple[Any, dict[str, Any]]:
    from diffusers import FluxTransformer2DModel

    heads, side, text_tokens = (1, 4, 8) if setup.is_trial else (24, pixels // 16, 512)
    model: Any = FluxTransformer2DModel(
        num_attention_heads=heads, num_layers=2, num_single_layers=4
    )
    positions = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    return model, {
        "hidden_states": setup.random(1, side * side, model.config.in_channels),
        "encoder_hidden_states": setup.random(1, text_tokens, model.config.joint_attention_dim),
        "pooled_projections": setup.random(1, model.config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "img_ids": positions.float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }


# At the smaller size, Python's time between launches shows.
DENOISERS = [
    DenoiserWorkload(f"Flux, 6 of 57 blocks, {pixels}x{pixels}", partial(_build, pixels))
    for pixels in (1024, 512)
]
