"""Saves OmniVoice with seeded weights, in the layout of k2-fsa/OmniVoice."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

_SPECIAL_TOKENS = "denoise lang_start lang_end instruct_start instruct_end text_start text_end"


def save_omnivoice(folder: Path, width: int = 32, layers: int = 2) -> Path:
    """Saves a checkpoint with its codec. `width` and `layers` size the language model."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    library: Any = transformers
    vocabulary = {word: i for i, word in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = library.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in _SPECIAL_TOKENS.split()], special_tokens=True)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    backbone = library.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=width // 2,
    )
    config = _omnivoice_package().OmniVoiceConfig(
        audio_vocab_size=65, audio_mask_id=64, llm_config=backbone
    )
    _reinitialized(_omnivoice_package().OmniVoice(config)).save_pretrained(folder)
    ratios = [8, 5, 4, 2, 3]  # 25 frames a second.
    codec = library.HiggsAudioV2TokenizerConfig(
        target_bandwidths=[1.25],  # Eight codebooks of six bits.
        codebook_size=64,
        codebook_dim=8,
        acoustic_model_config={
            "model_type": "dac",
            "encoder_hidden_size": 2,
            "decoder_hidden_size": 64,
            "hidden_size": 16,
            "downsampling_ratios": ratios,
            "upsampling_ratios": ratios,
        },
        semantic_model_config={
            "model_type": "hubert",
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "conv_dim": [8] * 7,
            "num_conv_pos_embeddings": 16,
        },
    )
    _reinitialized(library.HiggsAudioV2TokenizerModel(codec)).save_pretrained(
        folder / "audio_tokenizer"
    )
    features = library.DacFeatureExtractor(sampling_rate=24000, hop_length=960)
    features.save_pretrained(folder / "audio_tokenizer")
    return folder


def load_stock(folder: Path) -> Any:
    """Loads a checkpoint with the makers' own package."""
    return _omnivoice_package().OmniVoice.from_pretrained(str(folder), dtype=torch.float32)


def hum(seconds: float, rate: int = 24000, pitch: float = 140) -> Any:
    """Returns a voice-like sound, rounded to 16-bit steps."""
    time = np.arange(int(seconds * rate)) / rate
    wave = np.sin(2 * np.pi * pitch * time * (1 + time / 9)) * (0.3 + 0.2 * np.sin(9 * time))
    return (np.round(wave * 2**15) / 2**15).astype(np.float32)


def _omnivoice_package() -> Any:
    with warnings.catch_warnings(action="ignore"):
        import omnivoice
    return omnivoice


@torch.no_grad()
def _reinitialized(model: Any) -> Any:
    """Redraws the weights, so that signals keep their size, and every code has a sound."""
    for name, tensor in model.state_dict().items():
        if name.endswith("codebook.embed") or "embed_tokens" in name or "audio_embed" in name:
            tensor.normal_(std=0.3)
        elif name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5 * (0.5 if tensor.ndim == 3 else 1))
    return model
