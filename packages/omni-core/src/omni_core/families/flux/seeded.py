"""Builds tiny Flux pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers

from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Flux pipeline with seeded weights."""
    return seeded.save_pipeline(flux, folder)


def flux(size: int) -> Any:
    """Returns a Flux pipeline with distilled guidance."""
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=size,
        attention_head_dim=32,
        joint_attention_dim=seeded.TEXT_WIDTH,
        pooled_projection_dim=seeded.TEXT_WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(8, 12, 12),
    )
    return diffusers.FluxPipeline(
        **seeded.numbered_encoders(seeded.clip_encoder(), seeded.t5_encoder()),
        vae=seeded.image_vae(size, **seeded.FLOW_LATENTS),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
