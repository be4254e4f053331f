"""Supplies Qwen-Image's transformer to the suite for real widths on an accelerator."""

from typing import Any

import torch

from omni_core.bench.device import DeviceSetup
from omni_core.bench.device_blocks import DenoiserWorkload


def _build(setup: DeviceSetup) -> tuple[Any, dict[str, Any]]:
    from diffusers import QwenImageTransformer2DModel

    heads, side, text_tokens = (1, 4, 8) if setup.is_trial else (24, 83, 128)
    model: Any = QwenImageTransformer2DModel(num_attention_heads=heads, num_layers=4)
    return model, {
        "hidden_states": setup.random(1, side * side, model.config.in_channels),
        "encoder_hidden_states": setup.random(1, text_tokens, model.config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, side, side)]],
    }


DENOISERS = [DenoiserWorkload("Qwen-Image, 4 of 60 blocks, 1328x1328", _build)]
