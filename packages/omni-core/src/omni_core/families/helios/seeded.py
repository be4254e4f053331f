"""Builds tiny Helios pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers

from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Helios Base with seeded weights."""
    return seeded.save_pipeline(base, folder)


def base(size: int) -> Any:
    """Returns Helios Base, which denoises each chunk at its full size."""
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    return diffusers.HeliosPipeline(**_components(size), scheduler=scheduler)


def mid(size: int) -> Any:
    """Returns Helios Mid, which has a pyramid of three sizes and CFG-Zero* guidance."""
    scheduler = diffusers.HeliosScheduler(use_dynamic_shifting=True)
    return diffusers.HeliosPyramidPipeline(
        **_components(size), scheduler=scheduler, is_cfg_zero_star=True
    )


def distilled(size: int) -> Any:
    """Returns Helios Distilled, which has the pyramid and needs no guidance."""
    scheduler = diffusers.HeliosDMDScheduler(use_dynamic_shifting=True)
    return diffusers.HeliosPyramidPipeline(
        **_components(size), scheduler=scheduler, is_distilled=True
    )


def transformer(size: int, **changes: Any) -> Any:
    """Returns the transformer that all three have."""
    config = {
        "num_attention_heads": 2 * size,
        "attention_head_dim": 32,
        "rope_dim": (12, 10, 10),
        "text_dim": seeded.TEXT_WIDTH,
        "ffn_dim": 128 * size,
        "num_layers": 2,
    }
    return diffusers.HeliosTransformer3DModel(**config | changes)


def _components(size: int) -> dict[str, Any]:
    encoder, tokenizer = seeded.t5_encoder("UMT5")
    return {
        "text_encoder": encoder,
        "tokenizer": tokenizer,
        "vae": diffusers.AutoencoderKLWan(base_dim=4 * size, num_res_blocks=1),
        "transformer": transformer(size),
    }
