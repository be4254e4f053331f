"""Finds, checks and loads a modular pipeline, whose parts may be in other repositories."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.components import Component, has_only_configs, unknown_class
from omni_core.checkpoints.errors import CODE_REMEDY, MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.model_in_file import ModelInFile
from omni_core.checkpoints.modular_adapter import adapter_class
from omni_core.checkpoints.part_sources import open_replacement
from omni_core.checkpoints.pipeline import check_component_names
from omni_core.checkpoints.prediction import scheduler_for
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.stored_models import check_stored, load_model, skeletons_of
from omni_core.config.settings import Settings
from omni_core.internals.loading import PIPELINE_CLASS_KEY

INDEX = "modular_model_index.json"
_BLOCKS_CONFIGS = ("modular_config.json", "config.json")


def is_modular(model: str, settings: Settings) -> bool:
    """Returns whether a folder or an id has the index of a modular pipeline."""
    return open_model(model, settings.revision, lambda repository: repository.has(INDEX))


@dataclass(frozen=True)
class _Part(Component):
    """A _Part is a component whose index names its folder."""

    folder_name: str = ""

    @property
    def subfolder(self) -> str:
        return self.folder_name


class ModularCheckpoint:
    """A ModularCheckpoint has the attributes of a `Checkpoint`, for a modular pipeline."""

    def __init__(self, model: str, settings: Settings, weights: bool = True) -> None:
        self.name = model
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.origins = {name: str(source) for name, source in settings.components.items()}
        self.other_weight_files: list[Path] = []
        self._settings = settings
        if weights and settings.components:
            self._open(wants_weights=False)  # A misfit is refused before any weights download.
            self.check_quantization()
        self._open(weights)

    def _open(self, wants_weights: bool) -> None:
        settings = self._settings
        self.models: dict[str, StoredModel] = {}
        self._others: dict[str, _Part] = {}
        """The parts that have no weights, such as tokenizers."""
        open_model(self.name, settings.revision, partial(self._read, wants_weights=wants_weights))
        own = dict(self.models)
        check_component_names(settings.components, own)
        for name, source in settings.components.items():
            if not isinstance(source, str):
                raise InputError(f"A modular pipeline takes one {name}. Give only one.")
            self.models[name] = open_replacement(
                name, source, own, self.name, settings, wants_weights
            )

    def check_quantization(self) -> None:
        """Refuses a part whose file does not fit, or whose quantization cannot load here."""
        for name, stored in self.models.items():
            check_stored(f"The {name} of {self.name}", stored, self.dtype)

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        """Its models on the meta device, less any that their configuration does not describe."""
        return skeletons_of(self.models, self.dtype)

    def load(self, defer_casts: bool = False) -> Any:
        """Loads the pipeline. Its own loader would only warn of a part that fails to load."""
        skeletons = self.skeletons if defer_casts else {}
        with explaining_failures(self.name):
            modular = self._without_parts()
            for name, stored in self.models.items():
                model = load_model(stored, skeletons.get(name), self.dtype)
                modular.register_components(**{name: model})
            for name, part in self._others.items():
                loader = getattr(importlib.import_module(part.library), part.class_name)
                folder = part.repository.folder / part.subfolder
                modular.register_components(**{name: loader.from_pretrained(folder)})
        unet = self.models.get("unet")
        if isinstance(unet, ModelInFile) and (scheduler := scheduler_for(unet.part.file, modular)):
            modular.register_components(scheduler=scheduler)
        return self.pipeline_class(modular)

    def _read(self, repository: Repository, wants_weights: bool) -> None:
        self.folder = repository.folder
        self.index = repository.read_json(INDEX)
        self._check_code(repository)
        repository.download_metadata("", with_code=self._settings.trust_remote_code)
        with explaining_failures(self.name):
            modular = self._without_parts()
        self.pipeline_class: Any = adapter_class(modular)
        for name in modular.components:
            match self.index.get(name):
                case [_, _, {"type_hint": [str(), str()]} as spec]:
                    self._find_part(repository, name, spec, wants_weights)

    def _check_code(self, repository: Repository) -> None:
        import diffusers

        configs = [repository.read_json(name) for name in _BLOCKS_CONFIGS if repository.has(name)]
        if any("auto_map" in config for config in configs) and not self._settings.trust_remote_code:
            raise InputError(f"{self.name!r} runs blocks of its own. {CODE_REMEDY}")
        name = str(self.index.get(PIPELINE_CLASS_KEY))
        if not hasattr(diffusers, name):
            raise unknown_class(self.name, "diffusers", name)

    def _without_parts(self) -> Any:
        from diffusers import ModularPipeline

        trusted = self._settings.trust_remote_code
        return ModularPipeline.from_pretrained(str(self.folder), trust_remote_code=trusted)

    def _find_part(
        self, repository: Repository, name: str, spec: Mapping[str, Any], wants_weights: bool
    ) -> None:
        """Records a part, from this repository if it has a copy, and else from where it says."""
        source = spec.get("pretrained_model_name_or_path") or spec.get("repo")
        subfolder = spec.get("subfolder") or ""
        library, class_name = spec["type_hint"]
        settings = replace(self._settings, variant=self._settings.variant or spec.get("variant"))

        def read(where: Repository) -> None:
            part = _Part(where, name, library, class_name, subfolder)
            self._record(part, settings, wants_weights)

        if subfolder and repository.has_folder(subfolder):
            read(repository)
        elif source:
            open_model(str(source), spec.get("revision"), read)

    def _record(self, part: _Part, settings: Settings, wants_weights: bool) -> None:
        repository = part.repository
        if part.is_foreign:
            raise InputError(
                f"The {part.name} of {self.name!r} is code from {part.library}. Load the pipeline "
                "yourself, and give it to Omni."
            )
        if not repository.files(part.subfolder):
            raise MissingFileError(
                f"{repository.describe(part.subfolder)} lacks the {part.name} of {self.name!r}. "
                f"Correct its place in {INDEX}."
            )
        repository.download_metadata(part.subfolder)
        part.check_class()
        if not part.model_class:
            part.check_vocabulary()
            self._others[part.name] = part
            return
        weights = None
        is_replaced = part.name in self._settings.components
        if not is_replaced and (
            wants_weights or not has_only_configs(repository, [part.subfolder])
        ):
            weights = part.weights(settings)
        if wants_weights and weights:
            weights.download()
        files = weights.downloaded_files() if weights else []
        folder = repository.folder / part.subfolder
        self.models[part.name] = StoredModel(part.model_class, folder, files, weights)
