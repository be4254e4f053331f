"""Builds tiny Qwen-Image pipelines with seeded weights. `size` multiplies the widths."""

from pathlib import Path
from typing import Any

import diffusers
import transformers

from omni_core.testing import seeded


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Qwen-Image pipeline with seeded weights."""
    return seeded.save_pipeline(generation, folder)


def generation(size: int) -> Any:
    """Returns a pipeline that makes a picture from text."""
    return diffusers.QwenImagePipeline(**_components(size))


def editing(size: int, class_name: str = "QwenImageEditPlusPipeline") -> Any:
    """Returns a pipeline that edits pictures. The first, `QwenImageEditPipeline`, takes one."""
    components = _components(size)
    area = {"shortest_edge": 56**2, "longest_edge": 112**2}
    processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=area),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=components["tokenizer"],
    )
    return getattr(diffusers, class_name)(**components, processor=processor)


def _components(size: int) -> dict[str, Any]:
    tokenizer = seeded.qwen_tokenizer()
    token_id = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={
            **seeded.DECODER,
            "rope_parameters": rope,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": seeded.TEXT_WIDTH,
            "fullatt_block_indexes": [1],
        },
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, shift_terminal=0.02
        ),
        "vae": diffusers.AutoencoderKLQwenImage(base_dim=4 * size, num_res_blocks=1),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        "tokenizer": tokenizer,
        "transformer": diffusers.QwenImageTransformer2DModel(
            num_layers=2,
            num_attention_heads=size,
            attention_head_dim=32,
            joint_attention_dim=seeded.TEXT_WIDTH,
            axes_dims_rope=(8, 12, 12),
        ),
    }
