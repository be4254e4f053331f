"""Builds tiny Wan pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers
import transformers

from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Wan 2.1 pipeline with seeded weights."""
    return seeded.save_pipeline(text_to_video, folder)


def text_to_video(size: int) -> Any:
    """Returns a Wan 2.1 pipeline that starts from text."""
    return diffusers.WanPipeline(**_shared_components(size), transformer=_transformer(size))


def image_to_video(size: int) -> Any:
    """Returns a Wan 2.1 pipeline that starts from a picture."""
    vision = transformers.CLIPVisionConfig(**seeded.ENCODER, image_size=32, patch_size=8)
    return diffusers.WanImageToVideoPipeline(
        **_shared_components(size),
        image_processor=transformers.CLIPImageProcessorPil(size=32, crop_size=32),
        image_encoder=transformers.CLIPVisionModel(vision),
        transformer=_transformer(
            size, in_channels=36, image_dim=seeded.TEXT_WIDTH, added_kv_proj_dim=32 * size
        ),
    )


def two_transformers(size: int) -> Any:
    """Returns Wan 2.2's larger layout, which changes its transformer part of the way."""
    first, second = _transformer(size), _transformer(size)
    return diffusers.WanPipeline(
        **_shared_components(size), transformer=first, transformer_2=second, boundary_ratio=0.875
    )


def text_or_image_to_video(size: int) -> Any:
    """Returns Wan 2.2's smaller layout, whose index names only the pipeline for text."""
    return diffusers.WanPipeline(
        **_shared_components(size) | {"vae": patched_vae(size)},
        transformer=_transformer(size, in_channels=48, out_channels=48),
        expand_timesteps=True,
    )


def patched_vae(size: int) -> Any:
    """Returns Wan 2.2's VAE, which Cosmos3 has too."""
    return diffusers.AutoencoderKLWan(
        base_dim=8 * size,
        z_dim=48,
        num_res_blocks=1,
        in_channels=12,
        out_channels=12,
        is_residual=True,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=[0.1] * 48,
        latents_std=[1.5] * 48,
    )


def scheduler() -> Any:
    """Returns Wan's flow-matching scheduler, which Cosmos3 has too."""
    return diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )


def _shared_components(size: int) -> dict[str, Any]:
    encoder, tokenizer = seeded.t5_encoder("UMT5")
    vae = diffusers.AutoencoderKLWan(base_dim=8 * size, num_res_blocks=1)
    return {"text_encoder": encoder, "tokenizer": tokenizer, "vae": vae, "scheduler": scheduler()}


def _transformer(size: int, **changes: int) -> Any:
    return diffusers.WanTransformer3DModel(
        num_attention_heads=size,
        attention_head_dim=32,
        text_dim=seeded.TEXT_WIDTH,
        ffn_dim=128 * size,
        num_layers=2,
        **changes,
    )
