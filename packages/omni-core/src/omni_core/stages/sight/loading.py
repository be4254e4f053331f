"""Checks and loads an image-text-to-text model, with its vision tower on omni's kernels."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.deferred import load_deferring_casts
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    explaining_failures,
    load_weights,
    read_config,
)
from omni_core.checkpoints.quantized.declaration import declaration_of
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.text import TextModel, open_text_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.integrations.decoding.fused_decoder import is_fusable, reads_narrow_weights
from omni_core.kernels.selection import Selector
from omni_core.stages.sight.processor import PROCESSOR_FILES
from omni_core.weights.offload.weight import forget, materialize, weight_of
from omni_core.weights.quantized.conversion import check_model, quantize_model
from omni_core.weights.quantized.layers import repack_layers


def model_config_of(config: StageConfig) -> Any:
    """Returns the transformers configuration of a stage's model. It downloads no weights."""
    trusts_code = config.settings.trust_remote_code

    def read(repository: Repository) -> Any:
        repository.path("config.json")
        if trusts_code:
            repository.download_metadata(with_code=True)
        return read_config(repository.name, repository.folder, trusts_code)

    return open_model(config.model or "", config.settings.revision, read)


def has_causal_form(config: StageConfig) -> bool:
    """Returns whether transformers also loads a stage's model as a causal language model."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return type(model_config_of(config)) in MODEL_FOR_CAUSAL_LM_MAPPING


def why_text_only(config: StageConfig) -> str | None:
    """Returns why a stage must run its model as a plain language model, if it must and it can.

    Raises:
        InputError: It must, and transformers has no such form of the model.
    """
    if config.values.get("engine") == "vllm":
        return None
    is_causal = has_causal_form(config)

    def reason_in(repository: Repository) -> str | None:
        with_vllm = "or use `engine: vllm` (`omni-core[vllm]`)"
        if config.parallel.tensor > 1:
            return f"Pictures are not read with a `tensor_parallel_size`. Remove it, {with_vllm}."
        if config.settings.quantized_files or (is_causal and declaration_of(repository)):
            return (
                "Pictures are not read with weights that are stored quantized. Give the original "
                f"model a `quantization` method, {with_vllm}."
            )
        if is_causal and not any(map(repository.has, PROCESSOR_FILES)):
            return f"{repository.name!r} has no {PROCESSOR_FILES[0]}. Download or copy it."
        return None

    reason = open_model(config.model or "", config.settings.revision, reason_in)
    if reason and not is_causal:
        raise InputError(reason)
    return reason


def open_whole_model(
    config: StageConfig, read_files: Callable[[Path], object], weights: bool = True
) -> TextModel:
    """Opens a model for the embedded engines, and refuses what it can before the weights download.

    `read_files` is given the model's folder at that point, and may refuse it too.
    """
    settings = config.settings

    def check(repository: Repository, model_config: Any) -> None:
        check_model_quantization(repository)
        if settings.quantization_on_load:
            check_model(whole_skeleton(model_config, settings), settings.quantization_on_load)
        # A processor keeps any second tokenizer in a folder of its own.
        folders = {name.rpartition("/")[0] for name in repository.files(recursive=True)}
        for folder in folders:
            if folder.endswith("_tokenizer"):
                repository.download_metadata(folder)
        read_files(repository.folder)

    model = open_text_model(config.model or "", settings, check, weights)
    tokenizer = model.tokenizer
    if tokenizer.eos_token_id is None and tokenizer.sep_token_id is not None:
        # A decoder with BERT's vocabulary ends its answer with the separator.
        return replace(model, eos_token_ids=model.eos_token_ids | {tokenizer.sep_token_id})
    return model


def whole_skeleton(model_config: Any, settings: Settings) -> Any:
    """Returns the model with its vision tower, and without weights."""
    from transformers import AutoModelForImageTextToText

    auto_class: Any = AutoModelForImageTextToText
    with torch.device("meta"), explaining_failures(model_config.name_or_path):
        return auto_class.from_config(
            deepcopy(model_config), dtype=None, trust_remote_code=settings.trust_remote_code
        )


@torch.no_grad()
def load_whole_model(folder: Path, settings: Settings, selector: Selector) -> Any:
    """Loads a model onto the device, quantized if the settings ask for that.

    Where the fused decoder may read them so, a float32 model's language model keeps the matrices
    that are stored in bfloat16. They lose nothing by it, and are quicker to read.
    """
    from transformers import AutoModelForImageTextToText

    dtype = getattr(torch, settings.dtype)
    config = read_config(str(folder), folder, settings.trust_remote_code)
    may_stay_narrow = (
        dtype == torch.float32
        and is_fusable(config.get_text_config())
        and not getattr(config, "quantization_config", None)
        and reads_narrow_weights(selector, torch.bfloat16)
    )
    if not (settings.quantization or may_stay_narrow):
        model = load_weights(AutoModelForImageTextToText, folder, config, settings, dtype, None)
        return model.to(selector.platform.device())
    model_class = type(whole_skeleton(config, settings))
    model = load_deferring_casts(model_class, folder, config, settings, dtype, None)
    if settings.quantization:
        quantize_model(model, settings.quantization, selector.platform, dtype)
    else:
        _keep_narrow(model)
    model.to(selector.platform.device())
    repack_layers(model, selector.platform)
    return model


def _keep_narrow(model: Any) -> None:
    """Makes a model's deferred casts, but not those of its language model's linear layers."""
    layers = [model.get_output_embeddings(), *model.get_decoder().modules()]
    for layer in layers:
        if type(layer) is nn.Linear:
            stored = weight_of(layer.weight).base
            if stored.dtype == torch.bfloat16:  # A new parameter leaves a tied embedding as it is.
                layer.weight = nn.Parameter(stored, requires_grad=False)
    for parameter in model.parameters():
        materialize(parameter)
        forget(parameter)


def parts_beside(model: nn.Module, language_model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields, by name, the largest modules of a model that hold nothing of its language model."""
    excluded = set(language_model.modules())
    for name, child in model.named_children():
        if excluded.isdisjoint(child.modules()):
            yield name, child
        elif child not in excluded:
            yield from parts_beside(child, language_model)
