"""Loads a transformers model that is about to be quantized, and leaves it mapped from its files."""

from pathlib import Path
from typing import Any

import torch

from omni_core.checkpoints.pretrained import find_weights, load_weights
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.config.settings import Settings


def load_deferring_casts(
    model_class: Any,
    folder: Path,
    config: Any,
    settings: Settings,
    dtype: torch.dtype,
    attention: str | None = "eager",
) -> Any:
    """Loads as `load_weights` does, but casts no weight until `materialize` is called on it.

    A cast would put the whole float model in memory. `model_class` cannot be an Auto class.
    """
    files = find_weights(Repository.local(folder), settings).downloaded_files()
    stored = StoredModel(model_class, folder, files)
    skeleton = None if stored.dtype in (None, dtype) else stored.skeleton(dtype)
    if skeleton is None or stored.dtype is None or not stored.can_defer_casts(skeleton):
        return load_weights(model_class, folder, config, settings, dtype, attention)
    model = load_weights(model_class, folder, config, settings, stored.dtype, attention)
    stored.defer_casts(model, skeleton)
    return model
