"""What the diffusers families' seeded checkpoints share, and their benchmark case.

`size` multiplies the models' widths. Tests use 1.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from omni_core.bench.families.cases import Case
from omni_core.runtime.omni import Omni
from omni_core.stages.diffusion import calling
from omni_core.stages.diffusion import stage as diffusion
from omni_core.stages.diffusion.batching import Batch

PROMPT = "a red cat"
WORDS = 272
"""Enough for any of the tokenizers."""
TEXT_WIDTH = 32
ENCODER = {
    "hidden_size": TEXT_WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**ENCODER, "vocab_size": WORDS, "num_key_value_heads": 1, "head_dim": 16}
_HEEDS_THE_PROMPT = re.compile(r"(attn2.to_v|add_v_proj|norm_added_k|attn2.norm_k).weight")
"""At their usual scale, another prompt would change a picture by less than a level."""
_BYTES = sorted(ByteLevel.alphabet())
_TURNS = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save(build: Callable[[int], Any], folder: Path, size: int = 1) -> Path:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipeline = build(size)
        models = (part for part in pipeline.components.values() if hasattr(part, "parameters"))
        for name, weight in (own for model in models for own in model.named_parameters()):
            # Norms start as the identity and biases as zero, which would hide a dropped one.
            if weight.squeeze().dim() <= 1 or not weight.any():
                weight.data += 0.1 * torch.randn_like(weight)
            if _HEEDS_THE_PROMPT.search(name):
                weight.data *= 4
    pipeline.save_pretrained(folder)
    return folder


def picture(seed: int = 0, width: int = 48, height: int = 32) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def qwen_tokenizer() -> Any:
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: number for number, word in enumerate([*_BYTES, "<|endoftext|>"])},
        merges=[],
        eos_token="<|im_end|>",
        chat_template=_TURNS,
    )
    names = ("im_start", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    return tokenizer


def t5(family: str = "T5") -> tuple[Any, Any]:
    """An encoder and its tokenizer."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *ascii_lowercase)]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=WORDS, d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512)
    return getattr(transformers, f"{family}EncoderModel")(config), tokenizer


def clip(kind: str = "CLIPTextModel", width: int = TEXT_WIDTH) -> tuple[Any, Any]:
    """An encoder and its tokenizer."""
    words = [*ascii_lowercase, *(f"{own}</w>" for own in ascii_lowercase)]
    vocab = {word: i for i, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    config = transformers.CLIPTextConfig(
        **ENCODER | {"hidden_size": width},
        vocab_size=WORDS,
        projection_dim=width,
        bos_token_id=len(words),
        eos_token_id=len(words) + 1,
    )
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)
    return getattr(transformers, kind)(config), tokenizer


def image_vae(size: int, **changes: Any) -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=[8 * size * times for times in (1, 2, 4, 4)],
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        norm_num_groups=4,
        **changes,
    )


def stock_output(pipeline: Any, prompt: str, seed: int, **options: Any) -> list[Any]:
    """One sample's pictures or frames, and then its sound if it has any."""
    if "input" in options:
        options["image"] = options.pop("input")
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator("cpu").manual_seed(seed)
    made = pipeline(prompt=prompt, generator=generator, output_type="pil", **options)
    if "video" in made:  # Cosmos3's has no batch.
        return [*made.video, *([made.sound] if "sound" in made else [])]
    return list(made.images) if "images" in made else [*made.frames[0], *made.get("audio", [])]


def omni_output(omni: Omni, prompt: str, seed: int, **options: Any) -> list[Any]:
    """As `stock_output`."""
    (result,) = omni.generate(prompt, seed=seed, **options)
    pictures = result.video.frames if result.video else result.images
    return [*pictures, *(audio.waveform for audio in result.audios)]


def case(title: str, build: Callable[[int], Any], size: int, options: Mapping[str, Any]) -> Case:
    def stock(folder: Path) -> Callable[[], Any]:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
        return lambda: stock_output(pipeline, PROMPT, 0, **options)

    frames = ", {num_frames} frames" * ("num_frames" in options)
    work = f"{{width}}x{{height}}{frames}, {{num_inference_steps}} steps".format_map(options)
    return Case(
        title=f"{title}, {work}",
        library="diffusers",
        save=lambda folder: save(build, folder, size),
        stock=stock,
        ask=lambda omni: omni_output(omni, PROMPT, 0, **options),
        inside=lambda omni: [(calling, "_call")],
        outside=lambda omni: [(Batch, "send"), (diffusion, "picture")],
    )
