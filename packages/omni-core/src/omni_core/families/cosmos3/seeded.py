"""Cosmos3: video with sound."""

from pathlib import Path
from typing import Any

import diffusers

from omni_core.bench.families import diffusers_parts as parts
from omni_core.families.wan import seeded as wan_seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Cosmos3 pipeline with seeded weights."""
    return parts.save(generation, folder)


def generation(size: int) -> Any:
    """It has no guardrail, which would download models."""
    transformer = diffusers.Cosmos3OmniTransformer(
        hidden_size=64 * size,
        intermediate_size=128 * size,
        head_dim=32,
        num_attention_heads=2 * size,
        num_key_value_heads=size,
        num_hidden_layers=2,
        vocab_size=parts.WORDS,
        rope_axes_dim=[6, 5, 5],
        sound_gen=True,
        sound_dim=8,
    )
    sound = diffusers.Cosmos3AVAEAudioTokenizer(
        vocoder_input_dim=8, dec_dim=4, dec_c_mults=(1, 1, 2, 2, 4), encoder_enabled=False
    )
    return diffusers.Cosmos3OmniPipeline(
        transformer=transformer,
        text_tokenizer=parts.qwen_tokenizer(),
        vae=wan_seeded.patched_vae(size),
        scheduler=wan_seeded.scheduler(),
        sound_tokenizer=sound,
        enable_safety_checker=False,
    )


_REQUEST = {"width": 192, "height": 192, "num_frames": 9, "num_inference_steps": 8}

CASES = (parts.case("Cosmos3, with sound", generation, 4, _REQUEST | {"enable_sound": True}),)
