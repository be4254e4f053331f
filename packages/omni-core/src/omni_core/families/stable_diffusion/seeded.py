"""Builds tiny Stable Diffusion pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers

from omni_core.testing import seeded

_PROJECTING = "CLIPTextModelWithProjection"


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Stable Diffusion XL pipeline with seeded weights."""
    return seeded.save_pipeline(sdxl, folder)


def sdxl(size: int) -> Any:
    """Returns a Stable Diffusion XL pipeline, whose denoiser is a UNet."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32 * size, 64 * size),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2 * size,
        use_linear_projection=True,
        cross_attention_dim=2 * seeded.TEXT_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + seeded.TEXT_WIDTH,
    )
    return diffusers.StableDiffusionXLPipeline(
        **seeded.numbered_encoders(seeded.clip_encoder(), seeded.clip_encoder(_PROJECTING)),
        vae=seeded.image_vae(size),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(
            beta_schedule="scaled_linear", steps_offset=1, timestep_spacing="leading"
        ),
    )


def sd3(size: int) -> Any:
    """Returns a Stable Diffusion 3 pipeline, whose denoiser is a transformer."""
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        num_layers=2,
        num_attention_heads=size,
        attention_head_dim=32,
        joint_attention_dim=seeded.TEXT_WIDTH,
        caption_projection_dim=32 * size,
        pooled_projection_dim=seeded.TEXT_WIDTH,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    half = seeded.TEXT_WIDTH // 2
    return diffusers.StableDiffusion3Pipeline(
        **seeded.numbered_encoders(
            seeded.clip_encoder(_PROJECTING, half),
            seeded.clip_encoder(_PROJECTING, half),
            seeded.t5_encoder(),
        ),
        vae=seeded.image_vae(size, **seeded.FLOW_LATENTS),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
