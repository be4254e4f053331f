"""Finds, checks and downloads a diffusers checkpoint, and loads it or says what is wrong."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError, Notice
from omni_core.checkpoints.components import (
    Component,
    components_of,
    has_only_configs,
    unknown_class,
)
from omni_core.checkpoints.controlnets import CONTROLNET, open_controlnets
from omni_core.checkpoints.errors import CODE_REMEDY, MissingFileError
from omni_core.checkpoints.file_names import names_file, refuse_unchosen_file
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.model_in_file import ModelInFile
from omni_core.checkpoints.part_sources import open_replacement
from omni_core.checkpoints.prediction import scheduler_for
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.quantized_component import (
    QuantizedComponent,
    files_by_component,
    given_file,
    stored_model,
)
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.single_file import SingleFile
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.stored_models import check_stored, load_model, skeletons_of
from omni_core.checkpoints.weights import WeightFiles, available_weights, require_variant
from omni_core.config.settings import Settings
from omni_core.internals.loading import PIPELINE_CLASS_KEY, loads_connected_pipelines
from omni_core.internals.pipeline_source import supports_bfloat16
from omni_core.internals.pipeline_traits import traits_by_name
from omni_core.internals.pipeline_unsupported import check_runnable
from omni_core.plugin.errors import unknown
from omni_core.weights.offload.weight import materialize

INDEX = "model_index.json"
_SAFETY_CHECKER = "safety_checker"


def pipeline_class(index: Mapping[str, Any]) -> Any:
    """Returns the class that a model_index.json names, or None unless diffusers has it."""
    import diffusers

    name = str(index.get(PIPELINE_CLASS_KEY))
    named = getattr(diffusers, _diffusers_name(name), None)
    is_pipeline = isinstance(named, type) and issubclass(named, diffusers.DiffusionPipeline)
    return named if is_pipeline else None


def check_extras(index: Mapping[str, Any]) -> None:
    """Refuses a pipeline that needs a missing package, which diffusers finds out after loading."""
    name = str(index.get(PIPELINE_CLASS_KEY))
    needed_extras = traits_by_name(name).needed_extras
    if needed_extras is None:
        return
    for module, extra in needed_extras(index).items():
        if not find_spec(module):
            raise InputError(f"{name} needs {module}. Install `omni-core[{extra}]`.")


def _diffusers_name(class_name: str) -> str:
    """Returns diffusers' name for a pipeline class, which a checkpoint may call something else."""
    return traits_by_name(class_name).loads_as or class_name


class Checkpoint:
    """A Checkpoint is a diffusers pipeline on disk or on the hub, checked and ready to load.

    Opening one downloads it, and reads its configurations and headers, but no weight. With
    `weights=False` the weights are not downloaded, and it is good only for planning.

    The model may be a single file, whose base pipeline then gives `folder` and `index`. The
    settings' `components` replace its models, or add ControlNets.
    """

    origins: Mapping[str, str] = MappingProxyType({})
    """By component, where the weights are from, if they are not all in one pipeline's folder."""
    notices: Sequence[Notice] = ()
    """What every result of this model should say."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        weights: bool = True,
        *,
        borrowed: Mapping[str, StoredModel] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Whatever `borrowed` and `arguments` name is not read from the checkpoint.

        Args:
            borrowed: By component, the models that come from elsewhere. They are planned, placed
                and quantized like its own.
            arguments: Other arguments for the pipeline's constructor, such as a tokenizer.
        """
        self.name = model
        self._settings = settings
        self._borrowed = dict(borrowed or {})
        self._arguments = dict(arguments or {})
        if settings.base_model and not names_file(model):
            raise InputError(
                f"`base_model` is for a model that is a single file, and {model!r} is none. Remove "
                "it. To take a part from another pipeline, use --component NAME=SOURCE."
            )
        if settings.base_model and names_file(settings.base_model):
            raise InputError(
                "`base_model` must be a pipeline's folder or id, and not a file. To take a part "
                f"from that file, use --component NAME={settings.base_model}."
            )
        if weights and (settings.components or names_file(model)):
            self._open(wants_weights=False)  # A misfit is refused before any weights download.
            self.check_quantization()
        self._open(weights)

    def _open(self, wants_weights: bool) -> None:
        read = partial(self._read, wants_weights=wants_weights)
        self._single_file = None
        if names_file(self.name):
            self._single_file = SingleFile(self.name, self._settings, download=wants_weights)
            self._single_file.open_base(read)
        else:
            open_model(self.name, self._settings.revision, read)
        self._take_components(wants_weights)
        if self._single_file and wants_weights:
            self._single_file.warn_of_unused()
            self.notices = self._single_file.notices()

    def _read(self, repository: Repository, wants_weights: bool) -> None:
        self.folder = repository.folder
        self.index = index = read_index(repository)
        check_runnable(str(index[PIPELINE_CLASS_KEY]))
        self.pipeline_class: Any = pipeline_class(index)
        if self._single_file:
            self._single_file.check_noise_schedule(index)
            self._leave_out_safety_checker()
        components = [
            component
            for component in components_of(repository, index, self.pipeline_class)
            if component.name not in self._borrowed | self._arguments
            and not (component.name == CONTROLNET and CONTROLNET in self._settings.components)
        ]
        _check_code(repository.name, index, components, self._settings)
        if wants_weights:
            check_extras(index | self._arguments)
        self.dtype = _dtype(self.pipeline_class, self._settings)
        settings = replace(self._settings, dtype=str(self.dtype).removeprefix("torch."))

        subfolders = {component.subfolder for component in components}
        with_code = settings.trust_remote_code  # A pipeline's own code lies beside the index.
        for subfolder in sorted(subfolders | {""} if with_code else subfolders):
            repository.download_metadata(subfolder, with_code)
        if loads_connected_pipelines(self.pipeline_class):
            repository.download(["README.md"])  # It names the other half of a combined pipeline.
        for component in components:
            component.check_class()
        model_names = [component.name for component in components if component.model_class]
        given = files_by_component(settings, [*model_names, *self._borrowed])
        replaced = self._replaced_models(repository, components, given)
        stored_here = [each for each in components if each.name not in given | replaced]
        chosen: dict[str, WeightFiles] = {}
        if wants_weights or not has_only_configs(repository, subfolders):
            chosen = _choose_weights(repository, stored_here, settings)

        files = {name: given_file(file, wants_weights) for name, file in given.items()}
        self._record_components(components, chosen, files)
        if wants_weights:
            self.check_quantization(apart_from=replaced)
            _download_weights(repository, stored_here, chosen, settings)
            self._record_components(components, chosen, files)  # Now with their files.

    def _leave_out_safety_checker(self) -> None:
        """No single file has one, and `from_single_file` does not take the base's either."""
        is_taken = _SAFETY_CHECKER in inspect.signature(self.pipeline_class or object).parameters
        if is_taken and _SAFETY_CHECKER not in self._settings.components:
            self._arguments.setdefault(_SAFETY_CHECKER, None)

    def _replaced_models(
        self, repository: Repository, components: list[Component], given: Mapping[str, str]
    ) -> dict[str, StoredModel]:
        """Returns, without weights, the models that the single file or `components` replace."""
        own = self._borrowed | {
            each.name: StoredModel(each.model_class, repository.folder / each.subfolder, [])
            for each in components
            if each.model_class
        }
        named = self._settings.components
        check_component_names(named, [*own, CONTROLNET], given)
        self._from_file: dict[str, ModelInFile] = {}
        if self._single_file:
            self._from_file = self._single_file.models_for(own, elsewhere={*named, *given})
            supplied = {*self._from_file, *named, *given, *self._borrowed}
            self._single_file.check_lacking(
                [name for name in own if name not in supplied],
                in_base=[name for name in own if available_weights(repository, name)],
            )
            self.origins = dict.fromkeys(own.keys() - self._borrowed.keys(), repository.name)
        return {name: own[name] for name in own if name in named or name in self._from_file}

    def _take_components(self, download: bool) -> None:
        """Puts the single file's models and the settings' `components` in their places."""
        settings = self._settings
        own = dict(self.models)
        self.models.update(self._from_file)
        sources = {
            name: [source] if isinstance(source, str) else source
            for name, source in settings.components.items()
        }
        for name in [name for name in sources if name != CONTROLNET]:
            (source,) = sources[name]
            self.models[name] = open_replacement(name, source, own, self.name, settings, download)
        if CONTROLNET in sources:
            self.pipeline_class, self.models[CONTROLNET] = open_controlnets(
                sources[CONTROLNET], self.pipeline_class, self.models, self.name, settings, download
            )
        origins = {**self.origins, **dict.fromkeys(self._from_file, self.name)}
        origins |= {name: ", ".join(each) for name, each in sources.items()}
        origins |= {
            name: file for name, file in settings.quantized_files.items() if name in origins
        }
        self.origins = dict(sorted(origins.items()))

    def _record_components(
        self,
        components: list[Component],
        chosen: Mapping[str, WeightFiles],
        given: Mapping[str, list[Path]],
    ) -> None:
        """Records each component with those of its weights that are on this disk."""
        self.models: dict[str, StoredModel] = dict(self._borrowed)
        self.other_weight_files: list[Path] = []
        """The weight files of components that load themselves."""
        self._others_variant: str | None = None
        for component in components:
            weights = chosen.get(component.name)
            if component.model_class:
                files = given.get(component.name)
                self.models[component.name] = stored_component(component, weights, files)
            elif weights:
                self.other_weight_files += weights.downloaded_files()
                self._others_variant = self._others_variant or weights.variant

    def check_quantization(self, apart_from: Collection[str] = ()) -> None:
        """Refuses a component whose file does not fit, or whose quantization cannot load here."""
        for name, stored in self.models.items():
            if name not in apart_from:
                check_stored(f"The {name} of {self.name}", stored, self.dtype)

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        """Its models on the meta device, less any that their configuration does not describe."""
        return skeletons_of(self.models, self.dtype)

    def load(self, defer_casts: bool = False) -> Any:
        """Loads the pipeline. With `defer_casts`, weights stay in their files until placed."""
        from diffusers import DiffusionPipeline

        skeletons = self.skeletons if defer_casts else {}
        with explaining_failures(self.name):
            models = {
                name: load_model(stored, skeletons.get(name), self.dtype)
                for name, stored in self.models.items()
            }
            if CONTROLNET in models:
                _materialize_patch_embedding(models.get("transformer"))
            # The base class would load optional components again, such as a second denoiser.
            pipeline = (self.pipeline_class or DiffusionPipeline).from_pretrained(
                str(self.folder),
                trust_remote_code=self._settings.trust_remote_code,
                torch_dtype=self.dtype,
                use_safetensors=None if self._settings.allow_pickle else True,
                variant=self._others_variant,
                **models,
                **self._arguments,
            )
        if isinstance(unet := self.models.get("unet"), ModelInFile):
            is_base_guessed = self._single_file is not None and not self._settings.base_model
            if scheduler := scheduler_for(unet.part.file, pipeline, is_base_guessed):
                pipeline.register_modules(scheduler=scheduler)
        return pipeline


def stored_component(
    component: Component, weights: WeightFiles | None, given: list[Path] | None
) -> StoredModel:
    """Describes a model with those of its weights that are on this disk, or with given ones."""
    model_class, repository = component.model_class, component.repository
    if given is not None:
        return QuantizedComponent(model_class, repository.folder / component.subfolder, given)
    return stored_model(model_class, repository, component.subfolder, weights)


def check_component_names(
    named: Mapping[str, Any], known: Collection[str], quantized: Collection[str] = ()
) -> None:
    """Refuses `components` that are not among the `known` models, or that are given twice."""
    for name, sources in named.items():
        if name not in known:
            raise unknown("model for `components`:", name, known)
        if name == CONTROLNET:
            continue
        if not isinstance(sources, str):
            raise InputError(f"`components` has {len(sources)} sources for the {name}. Give one.")
        if name in quantized:
            raise InputError(
                f"Both `components` and `quantization` name weights for the {name}. Give its file "
                "in `components` alone."
            )


def _materialize_patch_embedding(transformer: Any) -> None:
    """A pipeline may copy this into its ControlNet as it is built, so its cast cannot wait."""
    embedding = getattr(transformer, "pos_embed", None)
    for parameter in embedding.parameters() if isinstance(embedding, nn.Module) else ():
        materialize(parameter)


def read_index(repository: Repository) -> dict[str, Any]:
    """Returns a pipeline's model_index.json, or says what the repository has in its place."""
    if not repository.has(INDEX):
        if not repository.has("config.json"):
            refuse_unchosen_file(repository)
        raise MissingFileError(
            f"{repository.name} has no {INDEX}. Give the folder or id of a whole diffusers "
            "pipeline."
        )
    index = repository.read_json(INDEX)
    if PIPELINE_CLASS_KEY not in index:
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

    name = index[PIPELINE_CLASS_KEY]
    foreign = [component.library for component in components if component.is_foreign]
    if not isinstance(name, str):
        foreign.append(str(name))
    if foreign and not settings.trust_remote_code:
        raise InputError(f"{model!r} runs code of its own ({', '.join(foreign)}). {CODE_REMEDY}")
    if isinstance(name, str):
        class_name = _diffusers_name(name).removeprefix("Flax")
        if not hasattr(diffusers, class_name):
            raise unknown_class(model, "diffusers", name)


def _choose_weights(
    repository: Repository, components: list[Component], settings: Settings
) -> dict[str, WeightFiles]:
    chosen = {}
    for component in components:
        component.check_vocabulary()
        if weights := component.weights(settings):
            chosen[component.name] = weights
    require_variant(repository, [component.subfolder for component in components], settings.variant)
    return chosen


def _download_weights(
    repository: Repository,
    components: list[Component],
    chosen: Mapping[str, WeightFiles],
    settings: Settings,
) -> None:
    for component in components:
        if component.name not in chosen:
            repository.download(component.other_files(settings))
    repository.download(name for weights in chosen.values() for name in weights.file_names())


def _dtype(pipeline_class: Any, settings: Settings) -> torch.dtype:
    """Returns the settings' dtype, or float32 if a default of bfloat16 would not run."""
    dtype: torch.dtype = getattr(torch, settings.dtype)
    if dtype != torch.bfloat16 or pipeline_class is None or supports_bfloat16(pipeline_class):
        return dtype
    if settings.was_given("dtype"):
        raise InputError(
            f"{pipeline_class.__name__} cannot run in bfloat16. Choose float32 or float16."
        )
    return torch.float32
