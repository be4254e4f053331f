"""Builds the tiny components that the families' seeded diffusers checkpoints share.

`size` multiplies the models' widths. Tests use 1, and benchmarks more.
"""

import re
from collections.abc import Callable
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from omni_core.api import Request

VOCAB_SIZE = 272
"""Enough for any of the tokenizers."""
TEXT_WIDTH = 32
ENCODER = {
    "hidden_size": TEXT_WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**ENCODER, "vocab_size": VOCAB_SIZE, "num_key_value_heads": 1, "head_dim": 16}
"""ENCODER and DECODER are the sizes for transformers' configs of such models."""
FLOW_LATENTS = {"latent_channels": 16, "scaling_factor": 0.36, "shift_factor": 0.12}
"""The changes to `image_vae` that flow-matching transformers expect."""
_PROMPT_WEIGHTS = re.compile(r"(attn2.to_v|add_v_proj|norm_added_k|attn2.norm_k).weight")
"""These are scaled up, or another prompt would change no pixel by even one level of 255."""
_BYTES = sorted(ByteLevel.alphabet())
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_pipeline(build: Callable[[int], Any], folder: Path, size: int = 1) -> Path:
    """Saves the pipeline that `build(size)` returns, with the same weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipeline = build(size)
        for component in pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                _perturb(component)
    pipeline.save_pretrained(folder)
    return folder


def _perturb(model: torch.nn.Module) -> None:
    for name, weight in model.named_parameters():
        # Norms start as the identity and biases as zero, which would hide a dropped one.
        if weight.squeeze().dim() <= 1 or not weight.any():
            weight.data += 0.1 * torch.randn_like(weight)
        if _PROMPT_WEIGHTS.search(name):
            weight.data *= 4


def picture_request() -> Request:
    """Returns a request for a tiny picture, to serve as a family's `sample_request`."""
    options = {"width": 32, "height": 32, "num_inference_steps": 2}
    return Request(seed=0, prompt="a red cat", options=options)


def picture(seed: int = 0, width: int = 48, height: int = 32) -> Image.Image:
    """Returns a picture of seeded noise."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def qwen_tokenizer() -> Any:
    """Returns a `Qwen2Tokenizer` of single bytes, with a chat template and the vision tokens."""
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: number for number, word in enumerate([*_BYTES, "<|endoftext|>"])},
        merges=[],
        eos_token="<|im_end|>",
        chat_template=_CHAT_TEMPLATE,
    )
    names = ("im_start", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    return tokenizer


def t5_encoder(architecture: str = "T5") -> tuple[Any, Any]:
    """Returns a T5 or UMT5 encoder, and its tokenizer."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *ascii_lowercase)]
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=VOCAB_SIZE, d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512)
    return getattr(transformers, f"{architecture}EncoderModel")(config), tokenizer


def clip_encoder(class_name: str = "CLIPTextModel", width: int = TEXT_WIDTH) -> tuple[Any, Any]:
    """Returns a CLIP text encoder, and its tokenizer."""
    words = [*ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase)]
    vocab = {word: i for i, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    config = transformers.CLIPTextConfig(
        **ENCODER | {"hidden_size": width},
        vocab_size=VOCAB_SIZE,
        projection_dim=width,
        bos_token_id=len(words),
        eos_token_id=len(words) + 1,
    )
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)
    return getattr(transformers, class_name)(config), tokenizer


def image_vae(size: int, **changes: Any) -> Any:
    """Returns an `AutoencoderKL` with one latent for each 8 by 8 pixels."""
    return diffusers.AutoencoderKL(
        block_out_channels=[8 * size * factor for factor in (1, 2, 4, 4)],
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        norm_num_groups=4,
        **changes,
    )


def numbered_encoders(*pairs: tuple[Any, Any]) -> dict[str, Any]:
    """Names up to three encoders and their tokenizers as a diffusers pipeline's arguments."""
    components = {}
    for suffix, (encoder, tokenizer) in zip(("", "_2", "_3"), pairs, strict=False):
        components[f"text_encoder{suffix}"] = encoder
        components[f"tokenizer{suffix}"] = tokenizer
    return components
