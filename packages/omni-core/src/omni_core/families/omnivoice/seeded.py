"""OmniVoice on seeded weights, in the layout of k2-fsa/OmniVoice."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.bench.families.cases import Case, Functions
from omni_core.families.omnivoice import model as omnivoice_model
from omni_core.runtime.omni import Omni

_MARKS = "denoise lang_start lang_end instruct_start instruct_end text_start text_end"
_TEXT, _SAID, _STEPS = "The ferry leaves at nine, so do not be late.", "It was a fine day.", 16


def save_omnivoice(folder: Path, width: int = 32, layers: int = 2) -> Path:
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    stock: Any = transformers
    vocabulary = {word: i for i, word in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = stock.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens([f"<|{mark}|>" for mark in _MARKS.split()], special_tokens=True)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    backbone = stock.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=width // 2,
    )
    config = _makers().OmniVoiceConfig(audio_vocab_size=65, audio_mask_id=64, llm_config=backbone)
    _shaken(_makers().OmniVoice(config)).save_pretrained(folder)
    ratios = [8, 5, 4, 2, 3]  # 25 frames a second.
    codec = stock.HiggsAudioV2TokenizerConfig(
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
    _shaken(stock.HiggsAudioV2TokenizerModel(codec)).save_pretrained(folder / "audio_tokenizer")
    features = stock.DacFeatureExtractor(sampling_rate=24000, hop_length=960)
    features.save_pretrained(folder / "audio_tokenizer")
    return folder


def load_stock(folder: Path) -> Any:
    return _makers().OmniVoice.from_pretrained(str(folder), dtype=torch.float32)


def hum(seconds: float, rate: int = 24000, pitch: float = 140) -> Any:
    """A voice-like sound, in 16-bit steps."""
    time = np.arange(int(seconds * rate)) / rate
    wave = np.sin(2 * np.pi * pitch * time * (1 + time / 9)) * (0.3 + 0.2 * np.sin(9 * time))
    return (np.round(wave * 2**15) / 2**15).astype(np.float32)


def _makers() -> Any:
    with warnings.catch_warnings(action="ignore"):
        import omnivoice
    return omnivoice


@torch.no_grad()
def _shaken(model: Any) -> Any:
    """So that signals keep their size from layer to layer, and every code has a sound."""
    for name, tensor in model.state_dict().items():
        if name.endswith("codebook.embed") or "embed_tokens" in name or "audio_embed" in name:
            tensor.normal_(std=0.3)
        elif name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5 * (0.5 if tensor.ndim == 3 else 1))
    return model


def _stock(folder: Path) -> Callable[[], Any]:
    """Like omni, it prepares the reference only once."""
    model = load_stock(folder)
    voice = model.create_voice_clone_prompt((hum(3), 24000), _SAID * 2)

    def request() -> Any:
        torch.manual_seed(0)
        return model.generate(_TEXT, voice_clone_prompt=voice, num_step=_STEPS)[0]

    return request


def _ask(omni: Omni) -> Any:
    options: Any = {"ref_text": _SAID * 2, "num_inference_steps": _STEPS}
    return omni.generate(_TEXT, input=(hum(3), 24000), seed=0, **options)[0].audios[0].waveform[0]


def _inside(omni: Omni) -> Functions:
    model = omni._stage.components["model"]
    layers = model.llm, model.audio_heads
    return [
        (model, "generate"),
        (model, "_prepare_embed_inputs"),
        *((x, "forward") for x in layers),
    ]


CASES = (
    Case(
        title="OmniVoice, 4 layers of 384: a cloned sentence in 16 steps",
        library="omnivoice",
        save=partial(save_omnivoice, width=384, layers=4),
        stock=_stock,
        ask=_ask,
        inside=_inside,
        outside=lambda omni: [(omni._stage, "_report"), (omnivoice_model, "_unpadded")],
    ),
)
