"""The folder of a transformers checkpoint whose parts are more than its weights."""

from pathlib import Path

from huggingface_hub import snapshot_download

from omni_core.api import InputError
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize


def folder_of(model: str, settings: Settings) -> Path:
    try:
        if (folder := Path(model).expanduser()).is_dir():
            return folder
        wanted = ["*.json", "*.safetensors", "*.model", "*.txt", *["*.bin"] * settings.allow_pickle]
        return Path(snapshot_download(model, allow_patterns=wanted))
    except Exception as error:
        raise InputError(
            f"{model!r} is not a folder, and could not be downloaded ({summarize(error)}). Check "
            "its name and the network."
        ) from error
