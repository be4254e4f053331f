"""Describes and loads a pipeline's component whose weights are in quantized files."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.headers import TensorHeader
from omni_core.checkpoints.quantized.declaration import Declaration, declaration_of
from omni_core.checkpoints.quantized.files import QuantizedFiles, drop_quantization
from omni_core.checkpoints.quantized.fill import fill
from omni_core.checkpoints.quantized.find import find_file
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.weights import WeightFiles, require_safetensors
from omni_core.config.quantization import MAIN
from omni_core.config.settings import Settings
from omni_core.plugin.errors import unknown

log = logging.getLogger("omni_core")

_DENOISERS = ("transformer", "unet", "prior")


@dataclass(frozen=True)
class QuantizedComponent(StoredModel):
    """A QuantizedComponent has its folder's configuration, and the weights that are in `files`."""

    declaration: Declaration | None = None
    """What its folder says of the files. It is None for a file that the user gave instead."""

    @cached_property
    def header(self) -> dict[str, TensorHeader]:
        """Nothing, since its files' tensors are not the model's."""
        return {}

    def skeleton(self, dtype: torch.dtype) -> nn.Module | None:
        """Returns the model on the meta device, after refusing files that do not fit it."""
        model = super().skeleton(dtype)
        files = QuantizedFiles(self.files, self.declaration)
        if model is not None and files.are_downloaded:
            fill(model, files.tensors_for(model), on_meta=True)
        return model

    def load(self, dtype: torch.dtype) -> Any:
        """Returns the model on the host, with its quantized matrices mapped from the files."""
        model = super().skeleton(dtype)
        if model is None:
            raise InputError(
                f"{self.folder}/config.json does not describe a {self.model_class.__name__}. "
                "Download or copy it again."
            )
        fill(model, QuantizedFiles(self.files, self.declaration).tensors_for(model))
        return model.eval().requires_grad_(False)

    def _library_config(self) -> Any:
        config = super()._library_config()
        if self.is_transformers:
            return drop_quantization(config)
        return {key: value for key, value in config.items() if key != "quantization_config"}


def stored_model(
    model_class: Any, repository: Repository, subfolder: str, weights: WeightFiles | None
) -> StoredModel:
    """Describes a folder's model, quantized or not, with those weights that are on this disk."""
    folder = repository.folder / subfolder
    files = weights.downloaded_files() if weights else []
    declaration = declaration_of(repository, subfolder)
    if declaration is None:
        return StoredModel(model_class, folder, files, weights)
    require_safetensors(weights)
    return QuantizedComponent(model_class, folder, files, weights, declaration=declaration)


def files_by_component(settings: Settings, models: Collection[str]) -> dict[str, str]:
    """Returns the files that `quantization` names, by which of a pipeline's models each is for."""
    files = dict(settings.quantized_files)
    if MAIN in files:
        denoisers = [name for name in models if any(word in name for word in _DENOISERS)]
        if len(denoisers) != 1:
            raise InputError(
                "Say which of the pipeline's models the file in `quantization` is for, as in "
                f'{{"{(denoisers or [*models, "transformer"])[0]}": {{"file": ...}}}}. It has: '
                f"{', '.join(models)}."
            )
        files[denoisers[0]] = files.pop(MAIN)
    for name in files.keys() - set(models):
        raise unknown("component for a file in `quantization`:", name, models)
    return files


def given_file(reference: str, download: bool) -> list[Path]:
    """Returns a component's `files`, which are none if its file is yet to be downloaded."""
    path = find_file(reference, download=download)
    if path.is_file():
        return [path]
    log.info("%s is not downloaded, so a memory plan counts unquantized weights.", reference)
    return []
