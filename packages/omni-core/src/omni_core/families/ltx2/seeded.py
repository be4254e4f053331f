"""Builds tiny LTX-2 pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from string import ascii_lowercase
from typing import Any

import diffusers
import transformers

from omni_core.api import Request
from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny LTX-2 pipeline with seeded weights."""
    return seeded.save_pipeline(ltx2, folder)


def sample_request() -> Request:
    """Returns a request for a tiny clip."""
    options = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 2}
    return Request(seed=0, prompt="a red cat", options=options)


def ltx2(size: int) -> Any:
    """Returns an LTX-2 pipeline, which makes video with sound."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *ascii_lowercase]
    encoder = transformers.Gemma3Config(
        text_config=seeded.DECODER,
        vision_config={**seeded.ENCODER, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    connector = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    connectors: dict[str, int] = {}
    for stream in ("video", "audio"):
        connectors |= {f"{stream}_connector_{key}": value for key, value in connector.items()}
    vocabulary = {word: index for index, word in enumerate(words)}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        text_encoder=transformers.Gemma3ForConditionalGeneration(encoder),
        tokenizer=transformers.GemmaTokenizer(vocabulary, merges=[]),
        connectors=LTX2TextConnectors(
            caption_channels=seeded.TEXT_WIDTH,
            text_proj_in_factor=seeded.ENCODER["num_hidden_layers"] + 1,
            rope_type="split",
            **connectors,
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            in_channels=16,
            out_channels=16,
            num_attention_heads=size,
            attention_head_dim=32,
            cross_attention_dim=32 * size,
            audio_in_channels=32,
            audio_out_channels=32,
            audio_num_attention_heads=size,
            audio_attention_head_dim=16,
            audio_cross_attention_dim=16 * size,
            num_layers=2,
            caption_channels=seeded.TEXT_WIDTH,
            rope_type="split",
        ),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=16,
            block_out_channels=[16 * size * factor for factor in (1, 2, 4, 8)],
            decoder_block_out_channels=[16 * size * factor for factor in (1, 2, 4)],
            layers_per_block=[1] * 5,
            decoder_layers_per_block=[1] * 4,
            decoder_causal=False,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=32, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2
        ),
        vocoder=LTX2Vocoder(hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
    )
