"""Tells a model's kind from its files, and opens stages and connectors by name."""

import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_core.config.deploy.documents import THREE_STAGES
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.plugin.errors import InputError, OmniError, summarize, unknown

if TYPE_CHECKING:
    from omni_core.api import Connector, Request, Stage
    from omni_core.kernels.selection import Selector
    from omni_core.stages.cores import Cores

QWEN_OMNI = ("qwen3_omni_moe", "qwen2_5_omni")


def kind_of(model: str) -> str:
    """What is nothing else counts as diffusion, whose loader says what is wrong with it."""
    from omni_core.stages.voices import is_voice_model

    if model_file(model, "model_index.json", fetch=False):
        return "diffusion"
    if is_voice_model(model):
        return "speech"
    if "pi05" in ((config := _config(model)).get("type"), config.get("model_type")):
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
    if model_file(model, "model_index.json", fetch=True):
        return "diffusion"
    raise InputError(
        f"{model!r} is a {names[0]}. omni runs diffusers pipelines, causal language models, "
        "Whisper, Piper voices and the families in `omni models`. State its `kind` in a deploy "
        "file, or use optimize()."
    )


def _config(model: str) -> dict[str, Any]:
    config: Any = None
    with suppress(OSError, ValueError, RecursionError):
        path = model_file(model, "config.json", fetch=False) or model_file(
            model, "config.json", fetch=True
        )
        config = path and json.loads(path.read_bytes())
    return config if isinstance(config, dict) else {}


def model_file(model: str, name: str, fetch: bool) -> Path | None:
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        if (folder := Path(model).expanduser()).is_dir():
            return folder / name if (folder / name).is_file() else None
        return Path(hf_hub_download(model, name, local_files_only=not fetch))
    return None


def is_within_reach(model: str) -> bool:
    """Whether it is a folder or the hub answers. A download would keep trying for half a minute."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        if not Path(model).expanduser().is_dir():
            get_hf_file_metadata(hf_hub_url(model, "model_index.json"), timeout=10)
    except Exception as error:
        return isinstance(error, errors.HfHubHTTPError)
    return True


def is_h3(config: StageConfig) -> bool:
    """Refuses MiniMax-H3's keys for another diffusion model."""
    from omni_core.stages.h3 import layout

    if (found := layout.is_h3(config.model or "")) is False:
        for key in filter(config.values.get, ("task_type", "model_stage")):
            raise InputError(f"{config.sources[key]}: `{key}` is only for MiniMax-H3. Remove it.")
    return bool(found)


def _clones(config: StageConfig) -> bool:
    """Whether a speech stage is OmniVoice. Refuses its key for Piper."""
    from omni_core.stages.voices import is_voice_model

    model, key = config.model or "", "transcribe_model"
    if not is_voice_model(model):
        return bool(config.values.get(key)) or _config(model).get("model_type") == "omnivoice"
    if config.values.get(key):
        raise InputError(f"{config.sources[key]}: `{key}` is only for OmniVoice. Remove it.")
    return False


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
        case "text" if _config(config.model or "").get("model_type") in QWEN_OMNI:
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
        case "speech" if _clones(config):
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
