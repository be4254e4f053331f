"""Estimates the memory of each of Qwen Omni's three stages, from the model's configuration."""

from dataclasses import replace
from typing import Any

import torch

from omni_core.api import MemoryEstimate, Platform, StageSpec
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import read_config
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.sizes import skeleton_bytes
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni.parts import MODEL_CLASSES, check_transformers
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.planning.decoding_memory import DecoderShape
from omni_core.stages.text.memory import estimate_decoding
from omni_core.stages.text.ranks import check_division, weight_share

_ENCODER_NOTE = "the activations of its picture and sound encoders are left to the margin"


def estimate_thinker(spec: StageSpec, platform: Platform) -> MemoryEstimate:
    """Returns the estimate for a Thinker, with its encoders, which its first rank holds whole."""
    config = StageConfig.from_spec(spec)
    model = _skeleton(config)
    shape = DecoderShape.of(model.config.thinker_config.text_config)
    dtype = getattr(torch, config.settings.dtype)
    weight_bytes = skeleton_bytes(model.thinker, dtype)
    if config.parallel.tensor > 1:
        backbone = _backbone_of(model.thinker)
        on_other_ranks = 1 - weight_share(backbone, config)
        weight_bytes -= int(skeleton_bytes(backbone, dtype) * on_other_ranks)
    else:  # vLLM divides the encoders too.
        weight_bytes //= devices_per_replica({"parallel_config": {}, **config.values})
    keeps_hidden = model.config.enable_audio_output
    estimate = estimate_decoding(config, platform, shape, weight_bytes, keeps_hidden)
    return replace(estimate, note=_ENCODER_NOTE, remedy="lower `max_model_len` or `max_num_seqs`")


def estimate_talker(spec: StageSpec, platform: Platform) -> MemoryEstimate:
    """Returns the estimate for a Talker, with any code predictor."""
    config = StageConfig.from_spec(spec)
    talker = _skeleton(config).talker
    shape = DecoderShape.of(talker.model.config)
    weight_bytes = skeleton_bytes(talker, getattr(torch, config.settings.dtype))
    keeps_hidden = hasattr(talker, "code_predictor")
    estimate = estimate_decoding(config, platform, shape, weight_bytes, keeps_hidden)
    return replace(estimate, remedy="lower `max_model_len` or `max_num_seqs`")


def estimate_vocoder(spec: StageSpec) -> MemoryEstimate:
    """Returns the estimate for a vocoder. Qwen2.5-Omni's runs only in float32."""
    config = StageConfig.from_spec(spec)
    model = _skeleton(config)
    if hasattr(model, "code2wav"):
        weight_bytes = skeleton_bytes(model.code2wav, getattr(torch, config.settings.dtype))
    else:
        weight_bytes = skeleton_bytes(model.token2wav, torch.float32)
    return MemoryEstimate(
        weight_bytes=weight_bytes,
        working_bytes=weight_bytes,
        note="its working memory is taken to be as large as its weights",
    )


def check_thinker_division(config: StageConfig) -> None:
    """Refuses a `tensor_parallel_size` that cannot divide the Thinker."""
    if config.parallel.tensor > 1:
        check_division(_backbone_of(_skeleton(config).thinker), config)


def _backbone_of(thinker: Any) -> Backbone:
    check_transformers()
    return Backbone(thinker.model.language_model, thinker.lm_head)


def _skeleton(config: StageConfig) -> Any:
    import transformers

    def read(repository: Repository) -> Any:
        repository.path("config.json")
        return read_config(repository.name, repository.folder, trust_remote_code=False)

    model_config = open_model(config.model or "", config.settings.revision, read)
    with torch.device("meta"):
        return getattr(transformers, MODEL_CLASSES[model_config.model_type])(model_config)
