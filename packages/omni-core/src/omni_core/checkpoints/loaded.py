"""Presents a pipeline that its user has already loaded as if it were a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.checkpoints.modular_adapter import adapter_class
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.integrations.routing import components


def is_pipeline(value: object) -> bool:
    """Returns whether a value is a diffusers pipeline, of the classic or the modular kind."""
    from diffusers import DiffusionPipeline, ModularPipeline

    return isinstance(value, DiffusionPipeline | ModularPipeline)


def name_of(pipeline: Any) -> str:
    """Returns the id or the path that a pipeline was loaded from, or else the name of its class."""
    return str(getattr(pipeline, "name_or_path", None) or type(pipeline).__name__)


class LoadedCheckpoint:
    """A LoadedCheckpoint has the attributes of a `Checkpoint`, and no files."""

    def __init__(self, pipeline: Any) -> None:
        from diffusers import ModularPipeline

        self.name = name_of(pipeline)
        self.original = pipeline
        """The pipeline as its user gave it."""
        if isinstance(pipeline, ModularPipeline):
            pipeline = adapter_class(pipeline)(pipeline)
        self._pipeline = pipeline
        self.index = dict(pipeline.config)
        self.pipeline_class: Any = type(pipeline)
        self.dtype: torch.dtype = pipeline.dtype
        self.models: dict[str, StoredModel] = {}
        self.skeletons: dict[str, nn.Module] = components(pipeline)
        self.other_weight_files: list[Path] = []

    def check_quantization(self) -> None:
        """Refuses nothing, since its models have loaded."""

    def load(self, defer_casts: bool = False) -> Any:
        """Returns the pipeline."""
        return self._pipeline
