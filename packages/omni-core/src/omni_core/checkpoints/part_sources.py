"""Opens the source that `components` gives for one of a pipeline's models."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.checkpoints.components import has_only_configs
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.file_names import names_file, refuse_unchosen_file, split_id
from omni_core.checkpoints.file_parts import FilePart, PartKind, parts_in
from omni_core.checkpoints.find import is_model_id, local_folder, open_model
from omni_core.checkpoints.known_vaes import check_latent_space
from omni_core.checkpoints.model_in_file import ModelInFile
from omni_core.checkpoints.part_fit import check_replacement
from omni_core.checkpoints.quantized_component import stored_model
from omni_core.checkpoints.repository import Repository, join, read_json
from omni_core.checkpoints.single_file import DENOISER_NAMES, assign_parts
from omni_core.checkpoints.skeleton import StoredModel, is_transformers_class
from omni_core.checkpoints.weights import DIFFUSERS, TRANSFORMERS, choose_weights
from omni_core.checkpoints.weights_file import open_weights_file
from omni_core.config.settings import Settings
from omni_core.internals.single_file import MODEL_CLASS_KEY

_STAND_IN_CLASSES = {"AutoencoderKL": ("AutoencoderTiny",)}
"""By a model's class, the others that every pipeline can use in its place."""


def open_replacement(
    name: str,
    source: str,
    own: Mapping[str, StoredModel],
    pipeline_name: str,
    settings: Settings,
    download: bool,
) -> StoredModel:
    """Returns the model that takes the place of `own[name]`, or refuses one that does not fit."""
    problem = misfit_message(source, name, pipeline_name)
    if names_file(source):
        part = _part_for(name, open_parts(source, settings, download), own)
        described = own[name]
        if config := part.file.beside.get("config"):
            model_class = _replacing_class(read_json(config), own[name], problem)
            described = StoredModel(model_class, config.parent, [])
            check_replacement(described, own[name], problem)
        elif part.kind is PartKind.VAE:
            check_latent_space(part, own[name], problem)
        return ModelInFile.in_place_of(name, described, part, problem)

    def class_for(config: Mapping[str, Any]) -> Any:
        return _replacing_class(config, own[name], problem)

    given = open_folder(name, source, class_for, settings, download)
    check_replacement(given, own[name], problem)
    return given


def misfit_message(source: str, name: str, pipeline_name: str) -> str:
    """Returns the message for a source that does not fit, with a `{}` for the cause."""
    return (
        f"{source} does not fit as the {name} of {pipeline_name}: {{}}. Choose one that was made "
        "for this model."
    )


def open_parts(source: str, settings: Settings, download: bool) -> list[FilePart]:
    """Returns the models in a component's file. The settings' revision is not this file's."""
    return parts_in(open_weights_file(source, None, settings.allow_pickle, download))


def open_folder(
    name: str,
    source: str,
    class_for: Callable[[Mapping[str, Any]], Any],
    settings: Settings,
    download: bool,
) -> StoredModel:
    """Opens a model's own folder or id, or the component `name` of a whole pipeline's.

    Args:
        class_for: Returns the class for a model's config.json, or refuses it.
    """
    settings = replace(settings, revision=None, variant=None)  # Those are the pipeline's.
    model, inner = split_id(source.rstrip("/"))
    if local_folder(source) or not inner or not is_model_id(model) or local_folder(model):
        model, inner = source, ""
    if Path(source).name == "config.json":
        raise InputError(f"{source} is only a configuration. Give its folder as the {name}.")

    def read(repository: Repository) -> StoredModel:
        subfolder = _subfolder_of(name, repository, inner)
        repository.download_metadata(subfolder)
        model_class = class_for(repository.read_json(join(subfolder, "config.json")))
        if not download and has_only_configs(repository, [subfolder]):
            return stored_model(model_class, repository, subfolder, None)
        stems = TRANSFORMERS if is_transformers_class(model_class) else DIFFUSERS
        weights = choose_weights(repository, subfolder, settings, stems)
        if download:
            weights.download()
        return stored_model(model_class, repository, subfolder, weights)

    return open_model(model, None, read)


def class_name_in(config: Mapping[str, Any]) -> str:
    """Returns the class that a config.json of either library names."""
    return str(config.get(MODEL_CLASS_KEY) or (config.get("architectures") or ["model"])[0])


def _subfolder_of(name: str, repository: Repository, inner: str) -> str:
    for subfolder in (join(inner, name), inner):
        is_pipeline = repository.has(join(subfolder, "model_index.json"))
        if repository.has(join(subfolder, "config.json")) and not is_pipeline:
            return subfolder
    where = repository.describe(inner)
    if repository.has(join(inner, "model_index.json")):
        raise MissingFileError(
            f"{where} is a pipeline that has no {name}. To take another of its models, name that "
            f"one's folder, as in {where}/NAME."
        )
    refuse_unchosen_file(repository, inner)
    raise MissingFileError(
        f"{where} has no config.json. Give the {name} as a model's folder or id, a whole "
        "pipeline's, or a file."
    )


def _replacing_class(config: Mapping[str, Any], own: StoredModel, problem: str) -> Any:
    import diffusers

    named, needed = class_name_in(config), own.model_class.__name__
    # transformers loads an encoder from a whole model too, so those are compared by their type.
    if named == needed or (own.is_transformers and MODEL_CLASS_KEY not in config):
        return own.model_class
    if named in _STAND_IN_CLASSES.get(needed, ()):
        return getattr(diffusers, named)
    raise InputError(problem.replace("{}", f"its class is {named}, and must be {needed}"))


def _part_for(name: str, parts: list[FilePart], own: Mapping[str, StoredModel]) -> FilePart:
    """Returns the part of a file that is for a pipeline's model `name`."""
    if name.startswith("text_encoder"):
        wanted = PartKind.TEXT_ENCODER
    elif name.startswith(DENOISER_NAMES):
        wanted = PartKind.DENOISER
    elif name in ("vae", "audio_vae"):
        wanted = PartKind.VAE if name == "vae" else PartKind.AUDIO_VAE
    else:
        return parts[0]  # Only its tensors can tell whether it fits.
    fitting = [part for part in parts if part.kind is wanted]
    if len(fitting) > 1:
        return assign_parts(fitting, own).get(name, fitting[0])
    if fitting:
        return fitting[0]
    if len(parts) > 1:
        raise InputError(f"{parts[0].file.name} has no {name}. Choose a file that has one.")
    raise parts[0].misplaced(wanted)
