"""Finds, checks and downloads a diffusers checkpoint, and loads it or says what is wrong."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_layers, check_loaded, check_quantization
from omni_core.checkpoints.components import Component, components_of, is_outline, unknown_class
from omni_core.checkpoints.errors import CODE_REMEDY, MissingFileError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.checkpoints.skeleton import Stored
from omni_core.checkpoints.weights import Weights, require_variant
from omni_core.config.settings import Settings

INDEX = "model_index.json"

_RENAMED = {"Cosmos3OmniDiffusersPipeline": "Cosmos3OmniPipeline"}
"""Published checkpoints name these classes, which no release of diffusers has."""


def pipeline_class(index: Mapping[str, Any]) -> Any:
    """None unless it is one of diffusers' own."""
    import diffusers

    name = str(index.get("_class_name"))
    kind = getattr(diffusers, _RENAMED.get(name, name), None)
    is_pipeline = isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)
    return kind if is_pipeline else None


def check_extras(index: Mapping[str, Any]) -> None:
    """Before the weights are downloaded. diffusers would find out after loading them."""
    name = str(index.get("_class_name"))
    guarded = name.startswith("Cosmos") and index.get("enable_safety_checker", True)
    guarded = guarded and index.get("safety_checker") in (None, [None, None])
    for is_needed, module, extra in (
        (guarded, "cosmos_guardrail", "cosmos"),
        (name.startswith("QwenImageEdit"), "torchvision", "vision"),
    ):
        if is_needed and not find_spec(module):
            raise InputError(f"{name} needs {module}. Install `omni-core[{extra}]`.")


class Checkpoint:
    """Opening one reads its configurations and headers, and no weight.

    Without `weights` it downloads none either, and is good only for planning.
    """

    def __init__(self, model: str, settings: Settings, weights: bool = True) -> None:
        self.name, self._settings = model, settings
        open_model(model, settings.revision, partial(self._read, wants_weights=weights))

    def _read(self, repository: Repository, wants_weights: bool) -> None:
        self.folder = repository.folder
        self.index = index = _read_index(repository)
        self.pipeline_class: Any = pipeline_class(index)
        components = components_of(repository, index, self.pipeline_class)
        _check_code(self.name, index, components, self._settings)
        if wants_weights:
            check_extras(index)
        self.dtype = _dtype(self.pipeline_class, self._settings)
        settings = replace(self._settings, dtype=str(self.dtype).removeprefix("torch."))

        homes = {component.home for component in components}
        for home in sorted(homes | {""} if settings.trust_remote_code else homes):
            repository.download_metadata(home, with_code=settings.trust_remote_code)
        if getattr(self.pipeline_class, "_load_connected_pipes", False):
            repository.download(["README.md"])  # It names the other half of a combined pipeline.
        for component in components:
            component.check_class()
        chosen: dict[str, Weights] = {}
        if wants_weights or not is_outline(repository, homes):
            chosen = _choose_weights(repository, components, settings)

        self._describe(components, chosen)
        if wants_weights:
            self.check_quantization()
            for component in components:
                if component.name not in chosen:
                    repository.download(component.other_files(settings))
            repository.download(name for each in chosen.values() for name in each.file_names())
            self._describe(components, chosen)

    def _describe(self, components: list[Component], chosen: Mapping[str, Weights]) -> None:
        """Records each component with those of its weights that are on this disk."""
        self.models: dict[str, Stored] = {}
        self.others: list[Path] = []
        """The weight files of components that load themselves."""
        self._others_variant: str | None = None
        for component in components:
            weights = chosen.get(component.name)
            files = weights.files_at_hand() if weights else []
            if kind := component.model_class:
                home = self.folder / component.home
                self.models[component.name] = Stored(kind, home, files, weights)
            elif weights:
                self.others += files
                self._others_variant = self._others_variant or weights.variant

    def check_quantization(self) -> None:
        """Refuses a component that is quantized in a way that this machine cannot load."""
        for name, stored in self.models.items():
            config = stored.config or read_json(stored.home / "config.json")
            where = f"The {name} of {self.name}"
            check_quantization(where, config.get("quantization_config"), stored.is_transformers)

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        built = {}
        for name, stored in self.models.items():
            if (skeleton := stored.skeleton(self.dtype)) is not None:
                if stored.weights:
                    check_layers(str(stored.home), skeleton, stored.weights.tensor_names())
                built[name] = skeleton
        return built

    def load(self, defer_casts: bool = False) -> Any:
        """With `defer_casts`, weights stay in their files until a strategy places them."""
        from diffusers import DiffusionPipeline

        skeletons = self.skeletons if defer_casts else {}
        with explaining_failures(self.name):
            models = {
                name: load_model(stored, skeletons.get(name), self.dtype)
                for name, stored in self.models.items()
            }
            # The base class would load optional components again, such as Wan's transformer.
            return (self.pipeline_class or DiffusionPipeline).from_pretrained(
                str(self.folder),
                trust_remote_code=self._settings.trust_remote_code,
                torch_dtype=self.dtype,
                use_safetensors=None if self._settings.allow_pickle else True,
                variant=self._others_variant,
                **models,
            )


def load_model(stored: Stored, skeleton: nn.Module | None, dtype: torch.dtype) -> Any:
    """The pipeline's own loader would fill missing tensors with noise, and only warn."""
    assert stored.weights is not None
    defers = skeleton is not None and stored.dtype != dtype and stored.can_defer_casts(skeleton)
    dtype_key = "dtype" if stored.is_transformers else "torch_dtype"
    options = {dtype_key: stored.dtype if defers else dtype, **stored.weights.loader_options}
    model, report = stored.kind.from_pretrained(
        str(stored.home), output_loading_info=True, **options
    )
    check_loaded(str(stored.home), model, report)
    if defers:
        stored.defer_casts(model, skeleton)
    return model


def _read_index(repository: Repository) -> dict[str, Any]:
    if not repository.has(INDEX):
        raise MissingFileError(
            f"{repository.name} has no {INDEX}. Give the folder or id of a whole diffusers "
            "pipeline."
        )
    index = repository.read_json(INDEX)
    if "_class_name" not in index:
        raise InputError(
            f"{repository.folder / INDEX} is damaged (it names no pipeline class). Download or "
            "copy it again."
        )
    return index


def _check_code(
    model: str, index: Mapping[str, Any], components: list[Component], settings: Settings
) -> None:
    """Refuses code that is not trusted, and a pipeline that diffusers lacks."""
    import diffusers

    name = index["_class_name"]
    foreign = [component.library for component in components if component.is_foreign]
    if not isinstance(name, str):
        foreign.append(str(name))
    if foreign and not settings.trust_remote_code:
        raise InputError(f"{model!r} runs code of its own ({', '.join(foreign)}). {CODE_REMEDY}")
    if isinstance(name, str) and not hasattr(
        diffusers, _RENAMED.get(name, name).removeprefix("Flax")
    ):
        raise unknown_class(model, "diffusers", name)


def _choose_weights(
    repository: Repository, components: list[Component], settings: Settings
) -> dict[str, Weights]:
    chosen = {}
    for component in components:
        component.check_vocabulary()
        if weights := component.weights(settings):
            chosen[component.name] = weights
    require_variant(repository, [component.home for component in components], settings.variant)
    return chosen


def _dtype(kind: Any, settings: Settings) -> torch.dtype:
    """Some pipelines hand their last tensor straight to numpy, which has no bfloat16."""
    source = inspect.getsource(kind.__call__) if kind and settings.dtype == "bfloat16" else ""
    if ".numpy()" not in source or ".float()" in source:
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if settings.was_given("dtype"):
        raise InputError(f"{kind.__name__} cannot run in bfloat16. Choose float32 or float16.")
    return torch.float32
