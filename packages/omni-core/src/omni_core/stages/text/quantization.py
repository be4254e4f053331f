"""Checks a text stage's `quantization`, and loads a model so that it can be quantized cheaply."""

from pathlib import Path
from typing import Any

import torch

from omni_core.api import InputError
from omni_core.checkpoints.deferred import load_deferring_casts
from omni_core.checkpoints.pretrained import load_weights
from omni_core.checkpoints.text import causal_skeleton
from omni_core.config.settings import Settings
from omni_core.weights.quantized.conversion import check_model


def check_quantization(config: Any, settings: Settings, builds_backbone: bool) -> None:
    """Refuses a `quantization` that does not fit the model with this transformers config."""
    if settings.quantization is None:
        return
    if builds_backbone:
        raise InputError(
            f"`quantization` is not available for {config.model_type} on the embedded engine. "
            "Remove it, or use `engine: vllm` (`omni-core[vllm]`)."
        )
    skeleton = causal_skeleton(config, settings)
    if skeleton is not None and settings.quantization_on_load:
        check_model(skeleton, settings.quantization_on_load)


def load_causal_model(
    folder: Path, config: Any, settings: Settings, dtype: torch.dtype, attention: str | None
) -> Any:
    """Loads a causal language model. One that is to be quantized stays mapped from its files."""
    from transformers import AutoModelForCausalLM

    skeleton = causal_skeleton(config, settings) if settings.quantization else None
    if skeleton is None:
        return load_weights(AutoModelForCausalLM, folder, config, settings, dtype, attention)
    return load_deferring_casts(type(skeleton), folder, config, settings, dtype, attention)
