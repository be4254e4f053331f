"""Qwen-Image: generation, and editing with one picture or several."""

from pathlib import Path
from typing import Any

import diffusers
import transformers

from omni_core.bench.families import diffusers_parts as parts


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny Qwen-Image pipeline with seeded weights."""
    return parts.save(generation, folder)


def generation(size: int) -> Any:
    return diffusers.QwenImagePipeline(**_components(size))


def editing(size: int, kind: str = "QwenImageEditPlusPipeline") -> Any:
    """The first release, `QwenImageEditPipeline`, takes one picture only."""
    components, area = _components(size), {"shortest_edge": 56**2, "longest_edge": 112**2}
    processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=area),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=components["tokenizer"],
    )
    return getattr(diffusers, kind)(**components, processor=processor)


def _components(size: int) -> dict[str, Any]:
    tokenizer = parts.qwen_tokenizer()
    number = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={
            **parts.DECODER,
            "rope_parameters": rope,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": parts.TEXT_WIDTH,
            "fullatt_block_indexes": [1],
        },
        image_token_id=number("<|image_pad|>"),
        video_token_id=number("<|video_pad|>"),
        vision_start_token_id=number("<|vision_start|>"),
        vision_end_token_id=number("<|vision_end|>"),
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
            joint_attention_dim=parts.TEXT_WIDTH,
            axes_dims_rope=(8, 12, 12),
        ),
    }


_REQUEST = {"width": 256, "height": 256, "num_inference_steps": 8, "negative_prompt": " "}
# Its input is always brought to a million pixels.
_EDIT = _REQUEST | {"num_inference_steps": 2, "input": parts.picture()}

CASES = (
    parts.case("Qwen-Image", generation, 8, _REQUEST),
    parts.case("Qwen-Image, editing", editing, 2, _EDIT),
)
