"""Loads a Whisper model and its processor."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.deferred import load_deferring_casts
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    explaining_failures,
    find_weights,
    read_config,
)
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import WeightFiles
from omni_core.config.settings import Settings
from omni_core.weights.quantized.conversion import check_model


def check_whisper(repository: Repository, settings: Settings) -> WeightFiles:
    """Refuses what needs no weights to know, and returns the weights to download."""
    is_whisper = (
        repository.has("config.json")
        and repository.read_json("config.json").get("model_type") == "whisper"
    )
    if not is_whisper:
        raise MissingFileError(
            f"{repository.name!r} is not a Whisper model. Give one: openai/whisper-tiny."
        )
    check_model_quantization(repository)
    repository.download_metadata()
    check_vocabulary(repository, "", "WhisperTokenizer")
    generation = "generation_config.json"
    generation_config = repository.read_json(generation) if repository.has(generation) else {}
    if "no_timestamps_token_id" not in generation_config:
        raise MissingFileError(
            f"{repository.name!r} lacks Whisper's generation_config.json. Copy its base model's."
        )
    if settings.quantization:
        check_model(whisper_skeleton(repository), settings.quantization)
    return find_weights(repository, settings)


def whisper_skeleton(repository: Repository) -> nn.Module:
    """Returns the model on the meta device."""
    from transformers import WhisperForConditionalGeneration

    repository.path("config.json")
    config = read_config(repository.name, repository.folder, trust_remote_code=False)
    with explaining_failures(repository.name), torch.device("meta"):
        skeleton: nn.Module = WhisperForConditionalGeneration(config)
    return skeleton


def load_whisper(name: str, settings: Settings) -> tuple[Any, Any]:
    """Downloads a Whisper model if necessary, and returns it and its processor.

    Its weights stay mapped from their files, and each is cast only by `materialize`.
    """
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    def download(repository: Repository) -> Path:
        check_whisper(repository, settings).download()
        return repository.folder

    folder = open_model(name, settings.revision, download)
    with explaining_failures(name):
        processor = WhisperProcessor.from_pretrained(folder)
    dtype = getattr(torch, settings.dtype)
    model_class = WhisperForConditionalGeneration
    return load_deferring_casts(model_class, folder, None, settings, dtype, None), processor
