"""Finds a text model's folder, downloading it if need be, and reads all but its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from omni_core.api import InputError
from omni_core.checkpoints.hub import CODE_REMEDY, PICKLE_REMEDY
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize


class TextModel(NamedTuple):
    folder: Path
    tokenizer: Any
    generation: Any
    ends: frozenset[int]
    vocabulary: int


def open_text_model(model: str, settings: Settings) -> TextModel:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    local, trusted = Path(model).expanduser(), settings.trust_remote_code
    source = local if local.is_dir() else model
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trusted)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trusted)
        generation = GenerationConfig.from_model_config(config)
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(source)
        if trusted and (code := getattr(config, "auto_map", {}).get("AutoModelForCausalLM")):
            get_class_from_dynamic_module(code, source)  # Downloads it beside the weights.
        folder = weights_folder(source, settings.allow_pickle)
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{model!r} runs code of its own. {CODE_REMEDY}") from error
        raise InputError(
            f"Could not open {model!r} ({summarize(error)}). Check its name and files, and the "
            "network."
        ) from error
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise InputError(f"{model!r} has no tokenizer. Save one in its folder.")
    stated = generation.eos_token_id
    ends = {tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])} - {None}
    vocabulary = config.get_text_config().vocab_size
    known = frozenset(token for token in ends if token < vocabulary)
    return TextModel(folder, tokenizer, generation, known, vocabulary)


def weights_folder(source: Path | str, allow_pickle: bool) -> Path:
    def find(name: str) -> Path | None:
        if isinstance(source, Path):
            return source / name if (source / name).is_file() else None
        try:
            return Path(hf_hub_download(source, name))
        except hub_errors.EntryNotFoundError:
            return None

    for name in ("model.safetensors", *["pytorch_model.bin"] * allow_pickle):
        if file := find(name):
            return file.parent
        if index := find(f"{name}.index.json"):
            for shard in set(json.loads(index.read_bytes())["weight_map"].values()):
                if find(shard) is None:
                    raise InputError(f"{source} lacks {shard}. Download or copy it again.")
            return index.parent
    raise InputError(f"{source} lacks safetensors weights. {PICKLE_REMEDY}")
