"""Builds a tiny Cosmos3 Edge with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers

from omni_core.families.wan import seeded as wan_seeded
from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Cosmos3 Edge with seeded weights, and with the published scheduler."""
    return seeded.save_pipeline(as_published, folder)


def generation(size: int) -> Any:
    """Returns a pipeline with the makers' schedule, and no guardrail, which would be downloaded."""
    return diffusers.Cosmos3OmniPipeline(
        transformer=transformer(size),
        text_tokenizer=seeded.qwen_tokenizer(),
        vae=wan_seeded.patched_vae(size),
        scheduler=wan_seeded.scheduler(),
        enable_safety_checker=False,
        default_use_system_prompt=False,
        use_native_flow_schedule=True,
    )


def as_published(size: int) -> Any:
    """Returns the pipeline with Karras sigmas and no shift, which its makers' examples replace."""
    pipeline = generation(size)
    pipeline.scheduler = pipeline.scheduler.from_config(
        pipeline.scheduler.config, use_karras_sigmas=True, flow_shift=1.0
    )
    return pipeline


def transformer(size: int) -> Any:
    """Returns a transformer with Nemotron's layers."""
    return diffusers.Cosmos3OmniTransformer(
        hidden_size=64 * size,
        intermediate_size=128 * size,
        head_dim=32,
        num_attention_heads=2 * size,
        num_key_value_heads=size,
        num_hidden_layers=2,
        vocab_size=seeded.VOCAB_SIZE,
        rope_axes_dim=[6, 5, 5],
        hidden_act="relu2",
        qk_norm_for_text=False,
        use_und_k_norm_for_gen=True,
    )
