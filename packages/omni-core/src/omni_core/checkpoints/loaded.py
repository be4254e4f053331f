"""Presents a pipeline that its user has already loaded as if it were a checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.checkpoints.modular_adapter import adapter_class
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.integrations.routing import components
from omni_core.integrations.step_cache.denoiser_cache import cache_of
from omni_core.internals.foreign_code import runs_foreign_code
from omni_core.internals.step_cache import stateful_hooks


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
        self.is_modified = runs_foreign_code(pipeline) or any(
            stateful_hooks(model) for model in components(pipeline).values() if not cache_of(model)
        )
        """Whether its user has added code or a cache, which may remember earlier steps."""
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
