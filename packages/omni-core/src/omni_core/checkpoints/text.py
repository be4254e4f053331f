"""Finds, checks and downloads a text model, and reads all of it but its weights."""

import tempfile
import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_layers, check_vocabulary
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import explaining_failures, find_weights
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import Weights, available_weights
from omni_core.config.settings import Settings

EngineCheck = Callable[[Repository, Any], None]
"""Given the files and the transformers config, refuses a model that an engine cannot run."""


@dataclass(frozen=True)
class TextModel:
    folder: Path
    tokenizer: Any
    generation: Any
    ends: frozenset[int]
    vocabulary: int
    weights: Weights

    @cached_property
    def plain_folder(self) -> Path:
        """A folder whose only weights are the chosen ones, for an engine that knows no variants.

        Where that is not the model's own, it holds links, and lasts as long as this object.
        """
        weights, repository = self.weights, Repository.local(self.folder)
        if not any(other.variant for other in available_weights(repository, "")):
            return self.folder
        names = repository.files()
        links = {n: n for n in names if ".safetensors" not in n and not n.endswith(".bin")}
        if weights.is_sharded:
            links |= {name: name for name in weights.file_names()}
        plain = "pytorch_model.bin" if weights.is_pickled else "model.safetensors"
        links[f"{plain}.index.json" if weights.is_sharded else plain] = weights.entry
        view = Path(tempfile.mkdtemp(prefix="omni-model-"))
        weakref.finalize(self, rmtree, view, ignore_errors=True)
        for link, target in links.items():
            (view / link).symlink_to(self.folder.absolute() / target)
        return view


def open_text_model(
    model: str, settings: Settings, check: EngineCheck | None = None, weights: bool = True
) -> TextModel:
    """Whatever can be refused is refused before the weights are downloaded, if they are wanted."""

    def read(repository: Repository) -> TextModel:
        from transformers import AutoConfig

        repository.path("config.json")
        repository.download_metadata(with_code=settings.trust_remote_code)
        with explaining_failures(model):
            config = AutoConfig.from_pretrained(
                repository.folder, trust_remote_code=settings.trust_remote_code
            )
        if check:
            check(repository, config)
        check_vocabulary(repository, "")
        chosen = find_weights(repository, settings)
        text_model = _read_text_model(repository, config, chosen, settings)
        skeleton = causal_skeleton(config, settings)
        if skeleton:
            check_layers(model, skeleton, chosen.tensor_names())
        if weights:
            chosen.download()
            if skeleton and not chosen.is_sharded:  # Only now are a single file's names known.
                check_layers(model, skeleton, chosen.tensor_names())
        return text_model

    return open_model(model, settings.revision, read)


def causal_skeleton(config: Any, settings: Settings) -> nn.Module | None:
    """The model with no weights. None if transformers cannot make it, though an engine may."""
    from transformers import AutoModelForCausalLM

    classes: Any = AutoModelForCausalLM
    try:
        with torch.device("meta"):
            skeleton: nn.Module = classes.from_config(
                deepcopy(config),
                dtype=None,
                attn_implementation="eager",
                trust_remote_code=settings.trust_remote_code,
            )
    except Exception:
        return None
    return skeleton


def _read_text_model(
    repository: Repository, config: Any, weights: Weights, settings: Settings
) -> TextModel:
    from transformers import AutoTokenizer, GenerationConfig

    folder = repository.folder
    # transformers corrects the tokenizer class of some models, which it knows only by their ids.
    named = deepcopy(config)
    named.name_or_path = repository.name
    with explaining_failures(repository.name):
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, config=named, trust_remote_code=settings.trust_remote_code
        )
        if repository.has("generation_config.json"):
            generation = GenerationConfig.from_pretrained(folder)
        else:
            generation = GenerationConfig.from_model_config(config)
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise InputError(
            f"The tokenizer of {repository.name!r} has no vocabulary. Download or copy its "
            "tokenizer.json again."
        )
    stated = generation.eos_token_id
    ends = {tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])} - {None}
    vocabulary = config.get_text_config().vocab_size
    known = frozenset(token for token in ends if token < vocabulary)
    return TextModel(folder, tokenizer, generation, known, vocabulary, weights)
