"""Supplies Wan's transformer to the suite for real widths on an accelerator."""

from typing import Any

import torch

from omni_core.bench.device import DeviceSetup
from omni_core.bench.device_blocks import DenoiserWorkload


def _build(setup: DeviceSetup) -> tuple[Any, dict[str, Any]]:
    from diffusers import WanTransformer3DModel

    heads, hidden, latents = (1, 256, (1, 8, 8)) if setup.is_trial else (40, 13824, (9, 60, 104))
    model: Any = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=hidden, num_layers=2)
    return model, {
        "hidden_states": setup.random(1, model.config.in_channels, *latents),
        "encoder_hidden_states": setup.random(1, 512, model.config.text_dim),
        "timestep": torch.tensor([500]),
    }


DENOISERS = [DenoiserWorkload("Wan 14B, 2 of 40 blocks, 33 frames of 832x480", _build)]
