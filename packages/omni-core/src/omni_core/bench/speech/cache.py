"""Keeps what is slow to prepare, the recordings and the peer's models, between runs."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """Returns the cache's folder of this name. If it is missing, `fill` writes its files first."""
    folder = user_cache_path("omni") / "bench" / name
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # It takes its name only when it is complete, so an interruption leaves no half-written folder.
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        staged = Path(staging, name)
        staged.mkdir()
        fill(staged)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another run has just prepared the same.
                raise
    return folder
