"""Runs faster-whisper on the checkpoints that omni runs, converted by CTranslate2's converter."""

from functools import partial
from pathlib import Path
from typing import Any

from omni_core.bench.speech.cache import cached_folder


def converted(model: str, precision: str) -> Path:
    """Returns a folder with CTranslate2's form of a checkpoint, in "float32" or "int8".

    Each precision has its own file, so that converting at load never adds to the peer's memory.
    """
    from ctranslate2 import __version__

    name = f"ctranslate2-{__version__}-{model.replace('/', '--')}-{precision}"
    return cached_folder(name, partial(_convert, model, precision))


def load(model: str, precision: str, threads: int) -> Any:
    """Returns faster-whisper's `WhisperModel`."""
    from faster_whisper import WhisperModel

    folder = converted(model, precision)
    return WhisperModel(str(folder), device="cpu", compute_type=precision, cpu_threads=threads)


def _convert(model: str, precision: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    # Without these files, faster-whisper would use whisper-tiny's.
    files = ["tokenizer.json", "preprocessor_config.json"]
    converter = TransformersConverter(model, copy_files=files)
    converter.convert(str(folder), quantization=precision, force=True)
