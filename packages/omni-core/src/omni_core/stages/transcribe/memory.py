"""Estimates the memory of a Whisper model."""

from typing import Any

import torch

from omni_core.api import MemoryEstimate
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.sizes import skeleton_bytes
from omni_core.checkpoints.whisper import whisper_skeleton
from omni_core.config.settings import Settings
from omni_core.stages.transcribe.engine import beam_count
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import choose_layers

_LOGIT_COPIES = 4


def estimate_whisper(name: str, settings: Settings, max_windows: int) -> MemoryEstimate:
    """Returns the estimate for a model that transcribes so many windows at once."""
    skeleton: Any = open_model(name, settings.revision, whisper_skeleton)
    dtype = getattr(torch, settings.dtype)
    chosen = choose_layers(settings.quantization_on_load, {type(skeleton).__name__: skeleton})
    with as_if_quantized(chosen):
        weight_bytes = skeleton_bytes(skeleton, dtype)
    config = skeleton.config
    encoding = config.max_source_positions * (12 * config.d_model + 3 * config.encoder_ffn_dim)
    # The decoder keeps keys and values for each window's audio, and for each beam's tokens.
    beams = beam_count(max_windows)
    positions = max_windows * config.max_source_positions + beams * config.max_target_positions
    caches = 2 * config.decoder_layers * positions * config.d_model
    logits = _LOGIT_COPIES * beams * config.vocab_size * torch.float32.itemsize
    return MemoryEstimate(
        weight_bytes=weight_bytes,
        working_bytes=(encoding + caches) * dtype.itemsize + logits,
        remedy="choose a smaller model, or lower `max_num_seqs`",
    )
