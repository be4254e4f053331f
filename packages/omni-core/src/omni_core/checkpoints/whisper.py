"""Loads a Whisper model and its processor."""

from pathlib import Path
from typing import Any

import torch

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.hub import PICKLE_REMEDY
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize


def load_whisper(name: str, settings: Settings) -> tuple[Any, Any]:
    from transformers import PreTrainedConfig, WhisperForConditionalGeneration, WhisperProcessor

    source = str(Path(name).expanduser()) if name.startswith("~/") else name
    try:
        kind = PreTrainedConfig.get_config_dict(source)[0].get("model_type")
        if kind != "whisper":
            raise InputError(f"{name!r} is not a Whisper model. Give one: openai/whisper-tiny.")
        model, report = WhisperForConditionalGeneration.from_pretrained(
            source,
            dtype=getattr(torch, settings.dtype),
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
        )
        processor = WhisperProcessor.from_pretrained(source)
    except (OmniError, MemoryError):
        raise
    except Exception as error:
        if "model.safetensors" in str(error) and not settings.allow_pickle:
            raise InputError(f"{name!r} lacks safetensors weights. {PICKLE_REMEDY}") from error
        raise InputError(
            f"Could not load {name!r} ({summarize(error)}). Check its name and the network, or "
            "give a complete local folder."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name!r} lacks tensors, such as {missing[0]}. Download it again.")
    if not hasattr(model.generation_config, "no_timestamps_token_id"):
        raise InputError(f"{name!r} lacks Whisper's generation_config.json. Copy its base model's.")
    return model, processor
