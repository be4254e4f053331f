"""Tells a model's kind from its files, and opens stages and connectors by name."""

from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from omni_core.checkpoints.errors import HubError, MissingFileError, NoAccessError
from omni_core.checkpoints.find import is_model_id, local_folder, open_model
from omni_core.checkpoints.repository import Repository
from omni_core.config.deploy.documents import THREE_STAGES
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.plugin.errors import InputError, OmniError, summarize, unknown

if TYPE_CHECKING:
    from omni_core.api import Connector, Request, Stage
    from omni_core.kernels.selection import Selector
    from omni_core.stages.cores import Cores

QWEN_OMNI = ("qwen3_omni_moe", "qwen2_5_omni")
_INDEX = "model_index.json"


def kind_of(model: str, revision: str | None = None) -> str:
    """What is nothing else counts as diffusion, whose loader says what is wrong with it."""
    from omni_core.stages.voices import is_voice_model

    is_here = local_folder(model)
    if is_voice_model(model) and not (is_here and (is_here / _INDEX).is_file()):
        return "speech"
    if not (is_here or is_model_id(model)):
        return "diffusion"  # It may be a folder on a Ray node.
    try:
        return open_model(model, revision, _kind_in)
    except MissingFileError:
        return "diffusion"


def _kind_in(repository: Repository) -> str:
    if repository.has(_INDEX):
        return "diffusion"
    if repository.has("modular_model_index.json") and not repository.has("config.json"):
        return "diffusion"
    config = repository.read_json("config.json")
    if "pi05" in (config.get("type"), config.get("model_type")):
        return "action"
    if "model_type" not in config:
        return "diffusion"
    if config["model_type"] == "omnivoice":
        return "speech"
    if config["model_type"] in QWEN_OMNI:
        return THREE_STAGES if config.get("enable_audio_output", True) else "text"
    if config["model_type"] == "whisper":
        return "transcribe"
    names = config.get("architectures") or ["ForCausalLM"]
    if str(names[0]).endswith(("ForCausalLM", "LMHeadModel")):
        return "text"
    raise InputError(
        f"{repository.name!r} is a {names[0]}. omni runs diffusers pipelines, causal language "
        "models, Whisper, Piper voices and the families in `omni models`. State its `kind` in a "
        "deploy file, or use optimize()."
    )


def _model_type(config: StageConfig) -> object:
    def read(repository: Repository) -> object:
        return repository.read_json("config.json").get("model_type")

    return open_model(config.model or "", config.settings.revision, read)


def is_h3(config: StageConfig) -> bool:
    """Refuses MiniMax-H3's keys for another diffusion model."""
    from omni_core.stages.h3 import layout

    if (found := layout.is_h3(config.model or "", config.settings.revision)) is False:
        for key in filter(config.values.get, ("task_type", "model_stage")):
            raise InputError(f"{config.sources[key]}: `{key}` is only for MiniMax-H3. Remove it.")
    return bool(found)


def is_thinker(config: StageConfig) -> bool:
    """Whether a text stage is Qwen Omni's Thinker."""
    return _model_type(config) in QWEN_OMNI


def is_omnivoice(config: StageConfig) -> bool:
    """Whether a speech stage is OmniVoice. Refuses its key for Piper."""
    from omni_core.stages.voices import is_voice_model

    key = "transcribe_model"
    if is_voice_model(config.model or ""):
        if config.values.get(key):
            raise InputError(f"{config.sources[key]}: `{key}` is only for OmniVoice. Remove it.")
        return False
    if config.values.get(key):
        return True
    if not config.model or _has_downloaded_voices(config):
        return False
    try:
        return _model_type(config) == "omnivoice"
    except MissingFileError:
        return False


def _has_downloaded_voices(config: StageConfig) -> bool:
    """Someone's own collection of voices has no config.json, and must be known without the hub."""
    from omni_core.stages.voices import downloaded_voices

    return bool(downloaded_voices(config.model or "", config.settings.revision))


def is_out_of_reach(config: StageConfig) -> bool:
    """Whether a diffusion stage's index is neither on this disk nor to be had from the hub."""
    from omni_core.stages.h3 import layout

    try:
        return layout.is_h3(config.model or "", config.settings.revision) is None
    except (HubError, NoAccessError):
        return True


def check_model(config: StageConfig) -> None:
    """Refuses a model that this machine would refuse to load, and downloads no weights.

    Raises `HubError` where the hub is down and the cache does not tell.
    """
    model, settings = config.model or "", config.settings
    match config.kind:
        case "diffusion" if is_h3(config):
            from omni_core.stages.h3.checkpoint import H3Checkpoint

            H3Checkpoint(config, weights=False)
        case "diffusion":
            from omni_core.checkpoints.pipeline import Checkpoint

            Checkpoint(model, settings, weights=False).check_quantization()
        case "text":
            from omni_core.stages.text.loading import open_for_engine

            open_for_engine(config, weights=False)
        case "talker" | "vocoder":
            from omni_core.stages.qwen_omni.parts import Parts

            Parts(model, settings, weights=False)
        case "transcribe":
            from omni_core.checkpoints.whisper import check_whisper

            open_model(model, settings.revision, partial(check_whisper, settings=settings))
        case "action":
            from omni_core.stages.action_checkpoint import check_policy

            open_model(model, settings.revision, partial(check_policy, settings=settings))
        case "speech" if is_omnivoice(config):
            from omni_core.stages.omnivoice_model import check_omnivoice

            open_model(model, settings.revision, partial(check_omnivoice, settings=settings))
        case "speech":
            from omni_core.stages.voices import HUB_VOICES, Catalog

            catalog = Catalog(model or HUB_VOICES, settings)
            catalog.check_exists(config.values.get("voice") or catalog.default)


def open_stage(
    config: StageConfig, selector: "Selector", cores: "Cores", expected: "Request | None"
) -> "Stage":
    from omni_core.api import Stage, StageSetup

    if config.settings.attention is not None and config.values.get("engine") != "vllm":
        selector.named("attention", config.settings.attention)
    match config.kind:
        case "diffusion" if is_h3(config):
            from omni_core.stages.h3.stage import H3Stage

            return H3Stage(config, selector, cores, expected)
        case "diffusion":
            from omni_core.stages.diffusion import DiffusionStage

            return DiffusionStage(config, selector, cores, expected)
        case "text" if is_thinker(config):
            from omni_core.stages.qwen_omni.thinker import ThinkerStage

            return ThinkerStage(config, selector, cores)
        case "text":
            from omni_core.stages.text.stage import TextStage

            return TextStage(config, selector, cores)
        case "talker":
            from omni_core.stages.qwen_omni.talker import TalkerStage

            return TalkerStage(config, selector, cores)
        case "vocoder":
            from omni_core.stages.qwen_omni.vocoder import VocoderStage

            return VocoderStage(config, selector, cores)
        case "transcribe":
            from omni_core.stages.transcribe import TranscribeStage

            return TranscribeStage(config, selector, cores)
        case "action":
            from omni_core.stages.action import ActionStage

            return ActionStage(config, selector, cores)
        case "speech" if is_omnivoice(config):
            from omni_core.stages.omnivoice import OmniVoiceStage

            return OmniVoiceStage(config, selector, cores)
        case "speech":
            from omni_core.stages.speech import SpeechStage

            return SpeechStage(config, selector, cores)
    setup = StageSetup(
        stage_id=config.stage_id,
        model=config.model,
        settings=config.values,
        platform=selector.platform,
    )
    stage: Stage = _plugin("omni.stages", str(config.kind), setup, Stage)
    return stage


def open_connector(config: ConnectorConfig) -> "Connector":
    from omni_core.api import Connector

    connector: Connector = _plugin("omni.connectors", config.name, config.extra, Connector)
    return connector


def _plugin(group: str, name: str, argument: object, kind: type) -> Any:
    """Imported only now, so that a broken one fails only its own use."""
    entries = metadata.entry_points(group=group)
    if name not in entries.names:
        raise unknown(f"entry in {group}:", name, entries.names)
    entry = entries[name]
    package = entry.dist.name if entry.dist else entry.module
    try:
        factory = entry.load()
    except (Exception, SystemExit) as error:
        raise OmniError(
            f"{name!r}, of the package {package}, cannot be imported ({summarize(error)}). "
            "Install what it needs, or use another."
        ) from error
    if not isinstance(made := factory(argument), kind):
        raise OmniError(f"{name!r}, of the package {package}, did not return a {kind.__name__}.")
    return made
