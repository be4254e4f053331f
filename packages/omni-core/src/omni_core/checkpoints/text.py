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
from omni_core.checkpoints.pretrained import explaining_failures, find_weights, read_config
from omni_core.checkpoints.quantized.find import find_file, names_gguf, refuse_unchosen_gguf
from omni_core.checkpoints.quantized.gguf_text import GgufLanguageModel
from omni_core.checkpoints.quantized.gguf_tokenizer import generation_fields, tokenizer_of
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import WeightFiles, available_weights
from omni_core.config.settings import Settings

EngineCheck = Callable[[Repository, Any], None]
"""Given the files and the transformers config, refuses a model that an engine cannot run."""


@dataclass(frozen=True)
class TextModel:
    """A TextModel is all that a text engine needs to know about a model before it loads it."""

    folder: Path
    """Its folder, or its GGUF file."""
    tokenizer: Any
    generation_config: Any
    """Its transformers `GenerationConfig`."""
    eos_token_ids: frozenset[int]
    """The ids of the tokens that end an answer."""
    vocab_size: int
    """How many token ids the model has."""
    weights: WeightFiles | None
    """Its weight files, unless it is a GGUF file."""

    @cached_property
    def plain_folder(self) -> Path:
        """A folder whose only weights are the chosen ones, for an engine that knows no variants.

        Where that is not the model's own, it holds links, and lasts as long as this object.
        """
        weights = self.weights
        assert weights is not None
        repository = Repository.local(self.folder)
        if not any(other.variant for other in available_weights(repository, "")):
            return self.folder
        links = {
            name: name
            for name in repository.files()
            if ".safetensors" not in name and not name.endswith(".bin")
        }
        if weights.is_sharded:
            links |= {name: name for name in weights.file_names()}
        plain = "pytorch_model.bin" if weights.is_pickled else "model.safetensors"
        links[f"{plain}.index.json" if weights.is_sharded else plain] = weights.entry
        view = Path(tempfile.mkdtemp(prefix="omni-model-"))
        weakref.finalize(self, rmtree, view, ignore_errors=True)
        for link, target in links.items():
            (view / link).symlink_to(self.folder.absolute() / target)
        return view


def check_text_model(model: str, settings: Settings, check: EngineCheck | None = None) -> None:
    """Refuses what `open_text_model` would, as far as can be known without downloading weights."""
    if names_gguf(model) and not find_file(model, settings.revision, download=False).is_file():
        return  # All that describes it is in the file.
    open_text_model(model, settings, check, weights=False)


def open_text_model(
    model: str, settings: Settings, check: EngineCheck | None = None, weights: bool = True
) -> TextModel:
    """Finds and checks a text model, and downloads it, with its weights unless told not to.

    Whatever can be refused is refused before the weights are downloaded.
    """
    if names_gguf(model):
        return _open_gguf(model, settings)

    def read(repository: Repository) -> TextModel:
        refuse_unchosen_gguf(repository)
        repository.path("config.json")  # This refuses a model that has none.
        repository.download_metadata(with_code=settings.trust_remote_code)
        config = read_config(model, repository.folder, settings.trust_remote_code)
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
    """Returns the model without weights, or None if transformers cannot make it (vLLM may)."""
    from transformers import AutoModelForCausalLM

    auto_class: Any = AutoModelForCausalLM
    try:
        with torch.device("meta"):
            skeleton: nn.Module = auto_class.from_config(
                deepcopy(config),
                dtype=None,
                attn_implementation="eager",
                trust_remote_code=settings.trust_remote_code,
            )
    except Exception:
        return None
    return skeleton


def _open_gguf(model: str, settings: Settings) -> TextModel:
    from transformers import GenerationConfig

    if settings.variant:
        raise InputError(f"{model!r} names one GGUF file, so it has no variants. Remove `variant`.")
    path = find_file(model, settings.revision)
    stored = GgufLanguageModel(path)
    stored.check()
    with explaining_failures(model):
        tokenizer = tokenizer_of(stored.file)
        fields = generation_fields(stored.file)
        generation = GenerationConfig(**fields)
    vocabulary = stored.config.vocab_size
    end_ids = frozenset(token for token in fields["eos_token_id"] if token < vocabulary)
    return TextModel(path, tokenizer, generation, end_ids, vocabulary, weights=None)


def _read_text_model(
    repository: Repository, config: Any, weights: WeightFiles, settings: Settings
) -> TextModel:
    from transformers import AutoTokenizer, GenerationConfig

    folder = repository.folder
    # transformers corrects the tokenizer class of some models, which it knows only by their ids.
    named_config = deepcopy(config)
    named_config.name_or_path = repository.name
    with explaining_failures(repository.name):
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, config=named_config, trust_remote_code=settings.trust_remote_code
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
    eos_ids = generation.eos_token_id
    if not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    vocabulary = config.get_text_config().vocab_size
    end_ids = frozenset(
        token
        for token in (tokenizer.eos_token_id, *eos_ids)
        if token is not None and token < vocabulary
    )
    return TextModel(folder, tokenizer, generation, end_ids, vocabulary, weights)
