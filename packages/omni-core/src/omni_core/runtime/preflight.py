"""Finds what would stop a deployment from starting, without loading any weights.

`omni plan` lists these, and a pipeline refuses the first before it starts a stage. The checks are
the stages' own. Their modules import torch, so each is imported only when it is needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from omni_core.checkpoints.errors import HubError
from omni_core.config.deploy.interfaces import Interface, mismatches
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.config.deploy.schema import KINDS
from omni_core.plugin.errors import InputError, OmniError
from omni_core.stages import kinds

_MOONCAKE = "MooncakeTransferEngineConnector"
BY_KIND = {
    "transcribe": Interface(takes=("Audio",), makes=("Text",)),
    "text": Interface(takes=("Text",), makes=("Text",)),
    "speech": Interface(takes=("Text",), makes=("Audio",)),
    "talker": Interface(takes=("Tensors",), makes=("Tensors",)),
    "vocoder": Interface(takes=("Tensors",), makes=("Audio",)),
    "action": Interface(takes=("Text", "Picture"), makes=("Actions",)),
    "diffusion": Interface(takes=("Text", "Picture")),
}
THINKER = Interface(takes=("Text", "Picture", "Audio"), makes=("Text",), thinks=True)


def start_obstacles(deployment: Deployment) -> Iterator[str]:
    interfaces = {stage.stage_id: Interface() for stage in deployment.stages}
    for stage in deployment.stages:
        try:
            _check_connectors(stage)
            if stage.kind in KINDS and stage.model:
                interface = interfaces[stage.stage_id] = _interface(stage, deployment.stages)
                if stage_class := _class_to_check(stage):
                    interfaces[stage.stage_id] = replace(interface, options=stage_class.options)
                    if hasattr(stage_class, "check_config"):
                        stage_class.check_config(stage)
        except HubError:
            continue  # Nothing can be known, and the stage's own start will say why.
        except InputError as error:
            yield str(error)
    yield from mismatches(deployment.stages, interfaces)


def local_obstacles(stage: StageConfig) -> Iterator[str]:
    """What the stage would refuse as it opens on this machine, which must have its hardware."""
    try:
        if stage.settings.attention and stage.values.get("engine") != "vllm" and not stage.on_ray:
            from omni_core.kernels.platforms import open_platform

            open_platform(stage.platform).named("attention", stage.settings.attention)
        if stage.kind in KINDS and stage.model and _may_read_model(stage):
            kinds.check_model(stage)
    except HubError:
        return
    except OmniError as error:
        yield f"{stage.title}: {error}"


def _check_connectors(stage: StageConfig) -> None:
    for connector in stage.inputs.values():
        if connector.name == _MOONCAKE:
            from omni_core.runtime.mooncake import checked_extra

            checked_extra(connector.extra)


def _interface(stage: StageConfig, stages: Sequence[StageConfig]) -> Interface:
    """It reads the model's configuration only where an edge depends on it."""
    assert stage.kind is not None
    sources = {other.kind for other in stages if other.stage_id in stage.inputs}
    readers = {other.kind for other in stages if stage.stage_id in other.inputs}
    needs_a_thinker = bool(sources - {"text", "transcribe"}) or "talker" in readers
    if stage.kind == "text" and needs_a_thinker:
        return THINKER if _may_be_thinker(stage) else BY_KIND["text"]
    if stage.kind == "diffusion":
        part = stage.values.get("model_stage")
        takes = ("Tensors",) if part in ("denoiser", "decoder") else BY_KIND["diffusion"].takes
        if part in ("encoder", "denoiser"):
            return Interface(takes=takes, makes=("Tensors",))
        return Interface(takes=takes, makes=_diffusion_makes(stage) if readers else None)
    return BY_KIND[stage.kind]


def _diffusion_makes(stage: StageConfig) -> tuple[str, ...] | None:
    if not _may_read_model(stage):
        return None
    if kinds.is_h3(stage):
        return ("Video",)
    from omni_core.checkpoints.pipeline import Checkpoint
    from omni_core.stages.diffusion import output_kind

    pipeline_class = Checkpoint(stage.model or "", stage.settings, weights=False).pipeline_class
    return (output_kind(pipeline_class).__name__,) if pipeline_class else None


def _class_to_check(stage: StageConfig) -> Any:
    """The stage's class, if the user gave it something that only the class can judge."""
    has_defaults = bool(stage.values["default_sampling_params"])
    has_defaults &= not _is_from_recipe(stage, "default_sampling_params")
    match stage.kind:
        case "text" if has_defaults and not _may_be_thinker(stage):
            from omni_core.stages.text.stage import TextStage

            return TextStage
        case "text" if has_defaults:  # A Thinker has every option that another text stage has.
            from omni_core.stages.qwen_omni.thinker import ThinkerStage

            return ThinkerStage
        case "talker":
            from omni_core.stages.qwen_omni.talker import TalkerStage

            return TalkerStage
        case "vocoder":
            from omni_core.stages.qwen_omni.vocoder import VocoderStage

            return VocoderStage
        case "speech" if _may_read_model(stage) and kinds.is_omnivoice(stage):
            from omni_core.stages.omnivoice import OmniVoiceStage

            return OmniVoiceStage
        case "speech" if has_defaults and (_may_read_model(stage) or _is_piper(stage)):
            from omni_core.stages.speech import SpeechStage

            return SpeechStage
        case "transcribe" if has_defaults:
            from omni_core.stages.transcribe import TranscribeStage

            return TranscribeStage
        case "action" if has_defaults:
            from omni_core.stages.action import ActionStage

            return ActionStage
        case "diffusion" if stage.values.get("model_stage"):
            from omni_core.stages.h3.stage import H3Stage

            return H3Stage
    return None


def _may_be_thinker(stage: StageConfig) -> bool:
    return not _may_read_model(stage) or kinds.is_thinker(stage)


def _is_piper(stage: StageConfig) -> bool:
    from omni_core.stages.voices import is_voice_model

    return is_voice_model(stage.model or "")


def _may_read_model(stage: StageConfig) -> bool:
    """Only a stage's worker may have the model or the token, and a recipe is known to be right."""
    has_own_hub = any(name.startswith("HF_") for name in stage.env)
    return not (stage.on_ray or has_own_hub or _is_from_recipe(stage, "model"))


def _is_from_recipe(stage: StageConfig, key: str) -> bool:
    return stage.sources[key].startswith("recipes/")
