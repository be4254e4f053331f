"""Tells from a model's files which kinds of stage it needs, and which family it belongs to.

Only configuration files are read. torch is imported only if the name of its class does not tell.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_core.checkpoints.errors import HubError, MissingFileError, NoAccessError
from omni_core.checkpoints.file_names import is_diffusion_gguf, names_file
from omni_core.checkpoints.find import is_model_id, local_folder, open_model
from omni_core.checkpoints.quantized.find import names_gguf, refuse_unchosen_gguf
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.sentence_model import has_modules, is_plain_encoder
from omni_core.config.deploy.resolved import StageConfig
from omni_core.plugin.errors import InputError
from omni_core.plugin.families import InstalledFamily, installed_families
from omni_core.stages.speech.voices import downloaded_voices, is_voice_model

_PIPELINE_INDEX = "model_index.json"
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
_OTHER_HEAD_ENDINGS = ("Classification", "QuestionAnswering", "Retrieval")


def kinds_of(model: str, revision: str | None = None) -> Sequence[str]:
    """Returns the kinds of a model's stages, in order. Most models have one.

    A model whose files do not tell counts as diffusion, whose loader says what is wrong with it.
    """
    if names_file(model):
        return (_kind_of_file(model, revision),)
    folder = local_folder(model)
    if is_voice_model(model) and not (folder and (folder / _PIPELINE_INDEX).is_file()):
        return ("speech",)
    if not (folder or is_model_id(model)):
        return ("diffusion",)  # It may be a folder on a Ray node.
    try:
        return open_model(model, revision, _kinds_in)
    except MissingFileError:
        return ("diffusion",)


def family_of(stage: StageConfig, candidates: Sequence[InstalledFamily]) -> InstalledFamily | None:
    """Returns the candidate that recognizes the stage's model, if any does.

    Raises:
        MissingFileError: The model has none of the files that would say what it is.
    """
    model, revision = stage.model, stage.settings.revision
    if model and names_file(model):  # A single file belongs to the family of its base, if any.
        model, revision = stage.settings.base_model, None
    if not model or is_piper_model(stage):
        return None

    def find(repository: Repository) -> InstalledFamily | None:
        for family in candidates:
            if _recognize(family, repository):
                return family
        if not repository.has(_PIPELINE_INDEX):
            repository.path("config.json")  # It raises if this snapshot is too partial to judge.
        return None

    return open_model(model, revision, find)


def reads_pictures(stage: StageConfig) -> bool:
    """Returns whether a stage runs one of transformers' image-text-to-text models."""
    if stage.kind != "text" or not stage.model or names_file(stage.model):
        return False

    def read(repository: Repository) -> bool:
        if repository.has(_PIPELINE_INDEX):
            return False
        return _is_image_text_to_text(repository.read_json("config.json"))

    return open_model(stage.model, stage.settings.revision, read)


def is_piper_model(stage: StageConfig) -> bool:
    """Returns whether a stage runs Piper voices. These have no config.json, so no hub is asked."""
    if stage.kind != "speech" or not stage.model:
        return False
    if is_voice_model(stage.model):
        return True
    return bool(downloaded_voices(stage.model, stage.settings.revision))


def is_out_of_reach(stage: StageConfig) -> bool:
    """Returns whether the files that describe a model are neither cached nor to be had."""
    try:
        family_of(stage, installed_families())
    except (MissingFileError, HubError, NoAccessError):
        return True
    return False


def _recognize(family: InstalledFamily, repository: Repository) -> Sequence[str]:
    if family.record.recognize is None:
        return ()
    return family.record.recognize(repository)


def _kind_of_file(model: str, revision: str | None) -> str:
    if not names_gguf(model.partition("?")[0]):
        return "diffusion"
    try:
        return "diffusion" if is_diffusion_gguf(model, revision) else "text"
    except (InputError, HubError):
        return "text"  # Its loader says why the file cannot be read.


def _kinds_in(repository: Repository) -> Sequence[str]:
    for family in installed_families():
        if kinds := _recognize(family, repository):
            return tuple(kinds)
    return (_generic_kind(repository),)


def _generic_kind(repository: Repository) -> str:
    """Returns the kind of a model that no family recognizes."""
    if repository.has(_PIPELINE_INDEX):
        return "diffusion"
    if repository.has("modular_model_index.json") and not repository.has("config.json"):
        return "diffusion"
    if has_modules(repository):
        return "embed"
    if not repository.has("config.json"):
        refuse_unchosen_gguf(repository)
    config = repository.read_json("config.json")
    if "model_type" not in config:
        return "diffusion"
    if config["model_type"] == "whisper":
        return "transcribe"
    architectures = config.get("architectures") or ["ForCausalLM"]
    if _is_causal(str(architectures[0]), config) or _is_image_text_to_text(config):
        return "text"
    if is_plain_encoder(config):
        return "embed"
    raise InputError(
        f"{repository.name!r} is a {architectures[0]}. omni runs diffusers pipelines, causal "
        "language models, image-text-to-text models, embedding models, Whisper, Piper voices and "
        "the families in `omni models`. State its `kind` in a deploy file, or use optimize()."
    )


def _is_causal(architecture: str, config: Mapping[str, Any]) -> bool:
    if architecture.endswith(_CAUSAL_ENDINGS):  # This spares most models the import.
        return True
    its_own_class = str((config.get("auto_map") or {}).get("AutoModelForCausalLM"))
    if its_own_class.endswith(f".{architecture}"):
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _is_image_text_to_text(config: Mapping[str, Any]) -> bool:
    if "AutoModelForImageTextToText" in (config.get("auto_map") or ()):
        return True
    architecture = str((config.get("architectures") or [""])[0])
    is_causal = architecture.endswith(_CAUSAL_ENDINGS)
    if (is_causal or not architecture) and not config.keys() & {"vision_config", "text_config"}:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(str(config.get("model_type")))
    if is_causal:  # The language model may have been saved alone.
        return bool(architecture == model_class)
    return model_class is not None and not architecture.endswith(_OTHER_HEAD_ENDINGS)
