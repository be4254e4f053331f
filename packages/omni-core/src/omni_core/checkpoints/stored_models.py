"""Checks and loads the models of a pipeline, in whichever form each one is stored."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from omni_core.checkpoints.checks import check_layers, check_quantization
from omni_core.checkpoints.controlnets import SeveralControlNets
from omni_core.checkpoints.model_in_file import ModelInFile
from omni_core.checkpoints.pretrained import load_checked
from omni_core.checkpoints.quantized_component import (
    QuantizedComponent,
)
from omni_core.checkpoints.repository import read_json
from omni_core.checkpoints.skeleton import StoredModel


def skeletons_of(models: Mapping[str, StoredModel], dtype: torch.dtype) -> dict[str, nn.Module]:
    """Returns models on the meta device, less any that their configuration does not describe."""
    skeletons = {}
    for name, stored in models.items():
        skeleton = stored.skeleton(dtype)
        if skeleton is None:
            continue
        if stored.weights:
            check_layers(str(stored.folder), skeleton, stored.weights.tensor_names())
        skeletons[name] = skeleton
    return skeletons


def check_stored(where: str, stored: StoredModel, dtype: torch.dtype) -> None:
    """Refuses a model whose file does not fit, or whose quantization cannot load here."""
    if isinstance(stored, SeveralControlNets):
        for net in stored.nets:
            check_stored(where, net, dtype)
    elif isinstance(stored, QuantizedComponent):
        stored.skeleton(dtype)  # This checks its files, as far as they are known.
    else:
        config = stored.config or read_json(stored.folder / "config.json")
        check_quantization(where, config.get("quantization_config"), stored.is_transformers)


def load_model(stored: StoredModel, skeleton: nn.Module | None, dtype: torch.dtype) -> Any:
    """Loads one component. Given its skeleton, it defers the casts to `dtype` where it can."""
    if isinstance(stored, SeveralControlNets):
        skeletons: Any = [None] * len(stored.nets) if skeleton is None else skeleton.nets
        pairs = zip(stored.nets, skeletons, strict=True)
        return stored.model_class([load_model(net, each, dtype) for net, each in pairs]).eval()
    if isinstance(stored, ModelInFile):
        return stored.load(dtype, defer_casts=skeleton is not None)
    if isinstance(stored, QuantizedComponent):
        return stored.load(dtype)
    assert stored.weights is not None
    defers = skeleton is not None and stored.dtype != dtype and stored.can_defer_casts(skeleton)
    dtype_key = "dtype" if stored.is_transformers else "torch_dtype"
    options = {dtype_key: stored.dtype if defers else dtype}
    model = load_checked(
        stored.model_class.from_pretrained, stored.folder, stored.weights, **options
    )
    if defers:
        stored.defer_casts(model, skeleton)
    return model
