"""Loads a Whisper model and its processor."""

from pathlib import Path
from typing import Any

import torch

from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    explaining_failures,
    find_weights,
    load_weights,
)
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import WeightFiles
from omni_core.config.settings import Settings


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
    return find_weights(repository, settings)


def load_whisper(name: str, settings: Settings) -> tuple[Any, Any]:
    """Downloads a Whisper model if necessary, and returns it and its processor."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    def download(repository: Repository) -> Path:
        check_whisper(repository, settings).download()
        return repository.folder

    folder = open_model(name, settings.revision, download)
    with explaining_failures(name):
        processor = WhisperProcessor.from_pretrained(folder)
    dtype = getattr(torch, settings.dtype)
    model = load_weights(
        WhisperForConditionalGeneration, folder, None, settings, dtype, attention=None
    )
    return model, processor
