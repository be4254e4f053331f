"""Builds tiny Cosmos3 pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers

from omni_core.families.wan import seeded as wan_seeded
from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Cosmos3 pipeline with seeded weights."""
    return seeded.save_pipeline(generation, folder)


def generation(size: int) -> Any:
    """Returns a pipeline for video with sound. It has no guardrail, which would download models."""
    transformer = diffusers.Cosmos3OmniTransformer(
        hidden_size=64 * size,
        intermediate_size=128 * size,
        head_dim=32,
        num_attention_heads=2 * size,
        num_key_value_heads=size,
        num_hidden_layers=2,
        vocab_size=seeded.VOCAB_SIZE,
        rope_axes_dim=[6, 5, 5],
        sound_gen=True,
        sound_dim=8,
    )
    sound = diffusers.Cosmos3AVAEAudioTokenizer(
        vocoder_input_dim=8, dec_dim=4, dec_c_mults=(1, 1, 2, 2, 4), encoder_enabled=False
    )
    return diffusers.Cosmos3OmniPipeline(
        transformer=transformer,
        text_tokenizer=seeded.qwen_tokenizer(),
        vae=wan_seeded.patched_vae(size),
        scheduler=wan_seeded.scheduler(),
        sound_tokenizer=sound,
        enable_safety_checker=False,
    )
