"""Z-Image."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from omni_core.bench.families import diffusers_parts as parts


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Z-Image pipeline with seeded weights."""
    return parts.save(generation, folder)


def generation(size: int) -> Any:
    transformer = diffusers.ZImageTransformer2DModel(
        dim=32 * size,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=size,
        n_kv_heads=size,
        cap_feat_dim=parts.TEXT_WIDTH,
        axes_dims=[8, 12, 12],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):  # They may start unset.
        torch.nn.init.normal_(token)
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=parts.image_vae(size, latent_channels=16, scaling_factor=0.36, shift_factor=0.12),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**parts.DECODER)),
        tokenizer=parts.qwen_tokenizer(),
        transformer=transformer,
    )


_REQUEST = {"width": 256, "height": 256, "num_inference_steps": 8, "guidance_scale": 0}

CASES = (parts.case("Z-Image", generation, 8, _REQUEST),)
