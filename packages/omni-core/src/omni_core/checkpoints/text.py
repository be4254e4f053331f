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
from omni_core.checkpoints.quantized.declaration import declaration_of
from omni_core.checkpoints.quantized.files import QuantizedFiles
from omni_core.checkpoints.quantized.find import find_file, names_gguf, refuse_unchosen_gguf
from omni_core.checkpoints.quantized.gguf_file import read_gguf
from omni_core.checkpoints.quantized.gguf_tokenizer import generation_fields, tokenizer_of
from omni_core.checkpoints.quantized.language_model import QuantizedLanguageModel
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import WeightFiles, available_weights, require_safetensors
from omni_core.config.quantization import MAIN
from omni_core.config.settings import Settings
from omni_core.weights.quantized.conversion import check_model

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
    """Its weight files, unless they are in a GGUF file or in one that `quantization` names."""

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


def check_text_model(
    model: str, settings: Settings, check: EngineCheck | None = None
) -> Path | None:
    """Refuses what `open_text_model` would, as far as can be known without downloading weights.

    Returns the model's `TextModel.folder`, if its weights are there already.
    """
    if names_gguf(model):  # All that describes it is in the file.
        if find_file(model, settings.revision, download=False).is_file():
            return _open_gguf(model, settings).folder
        return None
    opened = open_text_model(model, settings, check, weights=False)
    if opened.weights:
        is_downloaded = bool(opened.weights.downloaded_files())
    else:
        is_downloaded = find_file(settings.quantized_files[MAIN], download=False).is_file()
    # An engine that gives no check reads quantized folders in its own way.
    if check and is_downloaded and (quantized := open_quantized(opened.folder, settings)):
        quantized.skeleton()
    return opened.folder if is_downloaded else None


def open_text_model(
    model: str, settings: Settings, check: EngineCheck | None = None, weights: bool = True
) -> TextModel:
    """Finds and checks a text model, and downloads it, with its weights unless told not to.

    Whatever can be refused is refused before the weights are downloaded.
    """
    if names_gguf(model):
        return _open_gguf(model, settings)

    def read(repository: Repository) -> TextModel:
        if not settings.quantized_files:
            refuse_unchosen_gguf(repository)
        repository.path("config.json")  # This refuses a model that has none.
        repository.download_metadata(with_code=settings.trust_remote_code)
        config = read_config(model, repository.folder, settings.trust_remote_code)
        if check:
            check(repository, config)
        check_vocabulary(repository, "")
        if file := _given_file(settings):
            find_file(file, download=weights)
            return _read_text_model(repository, config, None, settings)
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


def open_quantized(folder: Path, settings: Settings) -> QuantizedLanguageModel | None:
    """Returns the model at a `TextModel.folder`, unless transformers is to load its weights."""
    if folder.is_file():
        return QuantizedLanguageModel.from_gguf(read_gguf(folder))
    repository = Repository.local(folder)
    if file := _given_file(settings):
        files = QuantizedFiles([find_file(file)])
    elif declaration := declaration_of(repository):
        weights = find_weights(repository, settings)
        require_safetensors(weights)
        files = QuantizedFiles(weights.downloaded_files(), declaration)
    else:
        return None
    config = read_config(str(folder), folder, settings.trust_remote_code)
    return QuantizedLanguageModel.from_files(files, config, settings.trust_remote_code)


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


def _given_file(settings: Settings) -> str | None:
    """Returns the file that `quantization` names in place of the model's own weights."""
    files = settings.quantized_files
    if files.keys() - {MAIN}:
        raise InputError(
            f"A language model has no component {min(files)!r}. Give its file in `quantization` "
            'as {"file": ...}.'
        )
    return files.get(MAIN)


def _open_gguf(model: str, settings: Settings) -> TextModel:
    from transformers import GenerationConfig

    if settings.variant:
        raise InputError(f"{model!r} names one GGUF file, so it has no variants. Remove `variant`.")
    if settings.quantized_files:
        raise InputError(f"{model!r} is a file of weights already. Remove `quantization`.")
    path = find_file(model, settings.revision)
    file = read_gguf(path)
    stored = QuantizedLanguageModel.from_gguf(file)
    skeleton = stored.skeleton()
    if settings.quantization:
        check_model(skeleton, settings.quantization)
    with explaining_failures(model):
        tokenizer = tokenizer_of(file)
        fields = generation_fields(file)
        generation = GenerationConfig(**fields)
    vocabulary = stored.config.vocab_size
    end_ids = frozenset(token for token in fields["eos_token_id"] if token < vocabulary)
    return TextModel(path, tokenizer, generation, end_ids, vocabulary, weights=None)


def _read_text_model(
    repository: Repository, config: Any, weights: WeightFiles | None, settings: Settings
) -> TextModel:
    from transformers import AutoTokenizer, GenerationConfig

    folder = repository.folder
    # transformers corrects the tokenizer class of some models, which it knows only by their ids.
    named_config = deepcopy(config)
    named_config.name_or_path = repository.name
    with explaining_failures(repository.name):
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder,
            config=named_config,
            trust_remote_code=settings.trust_remote_code,
            mistral_format=False,  # mistral-common's tokenizer has no template or added tokens.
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
