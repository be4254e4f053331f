"""Builds tiny HiDream-I1 pipelines with seeded weights. `size` multiplies the widths."""

import shutil
from pathlib import Path
from typing import Any

import diffusers
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from omni_core.testing import seeded

SIDE = 256
"""The side of its square pictures. The real VAE enlarges four times as much, to 1024."""

_CLIP_WIDTH = 16
_CLIP_POSITIONS = 248


def save_checkpoint(folder: Path) -> Path:
    """Saves a tiny HiDream-I1 Full with seeded weights, and with its Llama among them."""
    return seeded.save_pipeline(full, folder)


def move_llama_out(checkpoint: Path, llama: Path) -> Path:
    """Lays a checkpoint out as its makers do: the index lists a Llama that lies elsewhere."""
    shutil.move(checkpoint / "text_encoder_4", llama)
    shutil.copytree(checkpoint / "tokenizer_4", llama, dirs_exist_ok=True)
    shutil.rmtree(checkpoint / "tokenizer_4")
    return llama


def full(size: int) -> Any:
    """Returns HiDream-I1 Full. Dev and Fast differ only in their weights and their scheduler."""
    vae = diffusers.AutoencoderKL(
        block_out_channels=[4 * size] * 2,
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=2,
        mid_block_add_attention=False,  # The pipeline's latents always have 16,384 positions.
        **seeded.FLOW_LATENTS,
    )
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return diffusers.HiDreamImagePipeline(
        **seeded.numbered_encoders(_long_clip(), _long_clip(), seeded.t5_encoder()),
        text_encoder_4=transformers.LlamaForCausalLM(transformers.LlamaConfig(**seeded.DECODER)),
        tokenizer_4=_llama_tokenizer(),
        transformer=transformer(size),
        vae=vae,
        scheduler=scheduler,
    )


def transformer(size: int, **changes: Any) -> Any:
    """Returns a transformer with one block of each kind. Its patches are twice the real ones."""
    config = {
        "patch_size": 4,
        "in_channels": 16,
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": 32,
        "num_attention_heads": size,
        "caption_channels": [seeded.TEXT_WIDTH] * 2,
        "text_emb_dim": 2 * _CLIP_WIDTH,
        "axes_dims_rope": (16, 8, 8),
        "llama_layers": [0, 1],
    }
    return diffusers.HiDreamImageTransformer2DModel(**config | changes)


def _long_clip() -> tuple[Any, Any]:
    encoder, tokenizer = seeded.clip_encoder("CLIPTextModelWithProjection", _CLIP_WIDTH)
    encoder.config.max_position_embeddings = _CLIP_POSITIONS
    return type(encoder)(encoder.config), tokenizer


def _llama_tokenizer() -> Any:
    """Returns a tokenizer of single bytes. Like Llama's, it has no token for padding."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|eot_id|>"]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[-1], model_max_length=131072
    )
