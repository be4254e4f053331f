"""Builds tiny Z-Image pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Z-Image pipeline with seeded weights."""
    return seeded.save_pipeline(generation, folder)


def generation(size: int) -> Any:
    """Returns a pipeline that makes a picture from text."""
    transformer = diffusers.ZImageTransformer2DModel(
        dim=32 * size,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=size,
        n_kv_heads=size,
        cap_feat_dim=seeded.TEXT_WIDTH,
        axes_dims=[8, 12, 12],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):  # They may start unset.
        torch.nn.init.normal_(token)
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=seeded.image_vae(size, **seeded.FLOW_LATENTS),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**seeded.DECODER)),
        tokenizer=seeded.qwen_tokenizer(),
        transformer=transformer,
    )
