"""Tells how much memory a model's weights will take, without downloading or reading any."""

import torch
from torch import nn

from omni_core.checkpoints.find import file_bytes
from omni_core.checkpoints.headers import read_headers
from omni_core.checkpoints.repository import join
from omni_core.checkpoints.weights import WeightFiles


def skeleton_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """Returns the size of a model once its floats are in this dtype. A tied weight counts once."""
    return sum(
        tensor.numel() * (dtype.itemsize if tensor.is_floating_point() else tensor.itemsize)
        for tensor in (*model.parameters(), *model.buffers())
    )


def loaded_bytes(weights: WeightFiles, dtype: torch.dtype) -> int:
    """Returns the size of unquantized weights in this dtype, for a model that has no skeleton."""
    if files := weights.downloaded_files():
        return sum(header.numel for header in read_headers(files).values()) * dtype.itemsize
    config = weights.repository.read_json(join(weights.subfolder, "config.json"))
    stored: torch.dtype = getattr(
        torch, config.get("dtype") or config.get("torch_dtype") or "float32"
    )
    return file_bytes(weights.repository, weights.file_names()) * dtype.itemsize // stored.itemsize
