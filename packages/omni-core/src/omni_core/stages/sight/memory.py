"""Estimates the memory of a stage that runs an image-text-to-text model."""

from dataclasses import replace

import torch

from omni_core.api import MemoryEstimate, Platform
from omni_core.checkpoints.sizes import skeleton_bytes
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolved import StageConfig
from omni_core.planning.decoding_memory import DecoderShape
from omni_core.stages.sight.features import FEATURE_CACHE_BYTES
from omni_core.stages.sight.loading import model_config_of, whole_skeleton
from omni_core.stages.text.memory import estimate_decoding
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import choose_layers

_TOWER_NOTE = "the activations of its vision tower are left to the margin"


def estimate_whole_model(config: StageConfig, platform: Platform) -> MemoryEstimate:
    """Returns the estimate for the language model and its vision tower, in the stage's dtype."""
    settings = config.settings
    is_vllm = config.values.get("engine") == "vllm"
    model_config = model_config_of(config)
    skeleton = whole_skeleton(model_config, settings)
    chosen = []
    if settings.quantization_on_load and not is_vllm:
        chosen = choose_layers(settings.quantization_on_load, {type(skeleton).__name__: skeleton})
    with as_if_quantized(chosen):
        weight_bytes = skeleton_bytes(skeleton, getattr(torch, settings.dtype))
    if is_vllm:
        weight_bytes //= devices_per_replica({"parallel_config": {}, **config.values})
    else:
        weight_bytes += FEATURE_CACHE_BYTES
    shape = DecoderShape.of(model_config.get_text_config(decoder=True))
    return replace(estimate_decoding(config, platform, shape, weight_bytes), note=_TOWER_NOTE)
