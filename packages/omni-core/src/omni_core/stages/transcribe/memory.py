"""Estimates the memory of a Whisper model."""

from typing import Any

import torch

from omni_core.api import MemoryEstimate
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.sizes import skeleton_bytes
from omni_core.checkpoints.whisper import whisper_skeleton
from omni_core.config.settings import Settings
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import choose_layers


def estimate_whisper(name: str, settings: Settings, concurrency: int) -> MemoryEstimate:
    """Returns the estimate for a model that transcribes so many windows at once."""
    skeleton: Any = open_model(name, settings.revision, whisper_skeleton)
    dtype = getattr(torch, settings.dtype)
    chosen = choose_layers(settings.quantization_on_load, {type(skeleton).__name__: skeleton})
    with as_if_quantized(chosen):
        weight_bytes = skeleton_bytes(skeleton, dtype)
    config = skeleton.config
    encoding = config.max_source_positions * (12 * config.d_model + 3 * config.encoder_ffn_dim)
    # The decoder keeps keys and values for the sound, and for its own tokens.
    positions = config.max_source_positions + config.max_target_positions
    decoding = 2 * config.decoder_layers * positions * config.d_model
    decoding += config.max_target_positions * config.vocab_size  # A prompt's logits.
    return MemoryEstimate(
        weight_bytes=weight_bytes,
        working_bytes=concurrency * max(encoding, decoding) * dtype.itemsize,
        remedy="choose a smaller model, or lower `max_num_seqs`",
    )
