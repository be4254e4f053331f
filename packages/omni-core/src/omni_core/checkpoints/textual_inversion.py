"""Reads textual inversions, and teaches them to a pipeline's tokenizers and text encoders.

diffusers' loader expands a word of several vectors only in some pipelines, only as it was spelled,
and after a prompt's length has been checked. Here the tokenizer itself expands it.
"""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.file_names import WEIGHT_SUFFIXES, names_file
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights_file import WeightsFile, open_weights_file
from omni_core.config.adapters import TextualInversion
from omni_core.internals.torch_modules import unwrapped
from omni_core.weights.offload.weight import ordinary_tensors, weight_of
from omni_core.weights.quantized.layers import QuantizedEmbedding

log = logging.getLogger("omni_core")

MAX_VECTORS = 75
"""What one chunk of CLIP's tokens holds."""
_MAX_TENSORS = 64
_FIRST, _SECOND, _LAST = "text_encoder", "text_encoder_2", "the last text encoder"
_ENCODER_OF_KEY = {
    "emb_params": _FIRST,
    "string_to_param": _FIRST,
    "string_to_param.*": _FIRST,
    "*": _FIRST,
    "clip_l": _FIRST,
    "clip_g": _SECOND,
    "t5": _LAST,
    "t5xxl": _LAST,
}
"""The keys that say which encoder a tensor is for. Any other key is a word, as in diffusers."""
_USUAL_STEMS = {"learned_embeds": _FIRST, "learned_embeds_2": _SECOND}


class LearnedWord(NamedTuple):
    """A LearnedWord is the vectors that one text encoder reads in place of a word."""

    word: str
    encoder: str
    vectors: Tensor
    file: str


def read_words(inversions: Sequence[TextualInversion], allow_pickle: bool) -> list[LearnedWord]:
    """Downloads and reads the files, which are small, and refuses two that share a word."""
    words: dict[tuple[str, str], LearnedWord] = {}
    for inversion in inversions:
        for reference in _files_of(inversion.path):
            file = open_weights_file(reference, None, allow_pickle, download=True)
            for word in _words_in(file, inversion.token):
                first = words.setdefault((word.word.casefold(), word.encoder), word)
                if first is not word:
                    raise InputError(
                        f"The textual inversions {first.file} and {word.file} both use the word "
                        f"{word.word!r}. Give one of them another `token`."
                    )
    return list(words.values())


def words_by_encoder(
    words: Sequence[LearnedWord], models: Mapping[str, Any]
) -> dict[str, list[LearnedWord]]:
    """Returns the words of each of a pipeline's text encoders, or refuses one that does not fit."""
    encoders = _encoder_names(models)
    placed: dict[str, list[LearnedWord]] = {}
    for word in words:
        name = encoders[-1] if encoders and word.encoder == _LAST else word.encoder
        if name == _FIRST and encoders == [_SECOND]:  # As in SDXL's refiner.
            if any(other.word == word.word and other.encoder == _SECOND for other in words):
                continue
            name = _SECOND
        if name not in encoders:
            raise InputError(
                f"The textual inversion {word.file} is for a {word.encoder}, which this model "
                "lacks. Choose one that was made for this model."
            )
        width = unwrapped(models[name]).get_input_embeddings().embedding_dim
        if word.vectors.shape[1] != width:
            raise InputError(
                f"The textual inversion {word.file} has vectors of width {word.vectors.shape[1]}, "
                f"and this model's {name} takes {width}. Choose one that was made for this model."
            )
        placed.setdefault(name, []).append(word)
    return placed


def teach(pipeline: Any, models: Mapping[str, Any], words: Sequence[LearnedWord]) -> None:
    """Adds the words to a pipeline's tokenizers, and their vectors to its text encoders."""
    placed = words_by_encoder(words, models)
    tokenizers = {name: _tokenizer_of(pipeline, name) for name in placed}
    for name, its_words in placed.items():
        tokens = _add_words(tokenizers[name], its_words)
        ids = tokenizers[name].convert_tokens_to_ids(tokens)
        _set_vectors(unwrapped(models[name]), ids, torch.cat([x.vectors for x in its_words]))
    for word in dict.fromkeys(word.word for word in words):
        readers = [name for name in placed if any(x.word == word for x in placed[name])]
        if others := [name for name in _encoder_names(models) if name not in readers]:
            log.warning(
                "The textual inversion %r has no vectors for %s, which will read it as plain text.",
                word,
                " or ".join(others),
            )


def _files_of(path: str) -> list[str]:
    """Returns a file as it is, or the files that diffusers' training left in a folder or an id."""
    if names_file(path) or os.path.isfile(os.path.expanduser(path)):  # noqa: PTH111, PTH113
        return [path]

    def read(repository: Repository) -> list[str]:
        for suffix in (".safetensors", ".bin"):
            if names := [stem + suffix for stem in _USUAL_STEMS if repository.has(stem + suffix)]:
                return [repository.describe(name) for name in names]
        names = [name for name in repository.files() if name.lower().endswith(WEIGHT_SUFFIXES)]
        if len(names) != 1:
            raise MissingFileError(
                f"{path} has no learned_embeds.safetensors, and {len(names)} other files of "
                "weights. Give the path of each textual inversion's file."
            )
        return [repository.describe(names[0])]

    return open_model(path, None, read)


def _words_in(file: WeightsFile, token: str | None) -> Iterator[LearnedWord]:
    # A1111's pickles also hold the id of the token that stood in during training.
    tensors = {key: x for key, x in file.tensors.items() if not key.startswith("string_to_token")}
    are_vectors = all(len(tensor.shape) in (1, 2) for tensor in tensors.values())
    has_layers = any(re.search(r"\.(weight|bias|alpha)$", key) for key in tensors)
    if not 1 <= len(tensors) <= _MAX_TENSORS or not are_vectors or has_layers:
        raise InputError(
            f"{file.name} is not a textual inversion, which holds only a few vectors. Check the "
            "file, and give a LoRA as --lora."
        )
    if token is not None and len(tensors.keys() - _ENCODER_OF_KEY.keys()) > 1:
        raise InputError(f"{file.name} has several words, so it takes no `token`. Leave that out.")
    stem = unicodedata.normalize("NFC", file.path.stem)  # macOS splits accents in files' names.
    for key, stored in tensors.items():
        vectors = torch.atleast_2d(stored.values()).to(torch.float32, copy=True)
        if not 1 <= len(vectors) <= MAX_VECTORS or not vectors.isfinite().all():
            raise InputError(
                f"The textual inversion {file.name} must have 1 to {MAX_VECTORS} vectors, with no "
                f"NaN or infinity, and it has {len(vectors)}. Use another copy or epoch."
            )
        if key in _ENCODER_OF_KEY:
            word, encoder = stem, _ENCODER_OF_KEY[key]
        else:
            word, encoder = key.removeprefix("string_to_param."), _USUAL_STEMS.get(stem, _FIRST)
        if not (token or word).strip():
            raise InputError(f"The textual inversion {file.name} has no word. Give it a `token`.")
        yield LearnedWord((token or word).strip(), encoder, vectors, file.name)


def _encoder_names(models: Mapping[str, Any]) -> list[str]:
    return sorted(
        name
        for name, model in models.items()
        if name.startswith(_FIRST) and hasattr(unwrapped(model), "get_input_embeddings")
    )


def _tokenizer_of(pipeline: Any, encoder: str) -> Any:
    tokenizer = getattr(pipeline, encoder.replace(_FIRST, "tokenizer"), None)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The {encoder} of {type(pipeline).__name__} has no tokenizer that can learn a word. "
            "Remove `textual_inversion`."
        )
    return tokenizer


def _add_words(tokenizer: Any, words: Sequence[LearnedWord]) -> list[str]:
    """Makes a tokenizer read each word as new tokens, one for each vector, and returns them all."""
    from tokenizers import AddedToken, Regex, normalizers

    tokens: list[str] = []
    replacements = {}
    for word in words:
        first = len(tokenizer) + len(tokens)
        its_tokens = [f"<learned{first + index}>" for index in range(len(word.vectors))]
        replacements[word.word] = " ".join(its_tokens)
        tokens += its_tokens
    # Added tokens that are `normalized` are looked for after the normalizer has put them in.
    tokenizer.add_tokens([AddedToken(token, normalized=True) for token in tokens])
    backend = tokenizer.backend_tokenizer
    steps = [
        normalizers.Replace(Regex(_pattern_of(word)), replacements[word])
        for word in sorted(replacements, key=len, reverse=True)  # One word may contain another.
    ]
    stock = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([*steps, *stock])
    return tokens


def _pattern_of(word: str) -> str:
    """Matches a word in any case, but not inside another, and with ComfyUI's prefix or without."""
    letter = "[A-Za-z0-9_]"
    before = f"(?<!{letter})" if re.match(letter, word[0]) else ""
    after = f"(?!{letter})" if re.match(letter, word[-1]) else ""
    return f"(?i){before}(?:embedding:)?{re.escape(word)}{after}"


def _set_vectors(encoder: Any, ids: list[int], vectors: Tensor) -> None:
    """Gives an encoder a larger embedding table, whose rows at `ids` are these vectors."""
    stock = encoder.get_input_embeddings()
    with ordinary_tensors():
        if isinstance(stock, QuantizedEmbedding):
            values = stock.quantized.dequantize()
        else:
            values = weight_of(stock.weight).base  # The parameter's cast may be deferred.
        rows = max(len(values), max(ids) + 1)
        table = stock.weight.new_zeros(rows, values.shape[1])
        table[: len(values)] = values
        table[ids] = vectors.to(table)
        if isinstance(stock, QuantizedEmbedding):
            encoder.set_input_embeddings(nn.Embedding.from_pretrained(table))
        else:  # The layer stays, since a subclass may scale what it looks up.
            weight_of(stock.weight).from_file = False
            weight_of(stock.weight).rest(table)
            stock.num_embeddings = rows
    encoder.config.get_text_config().vocab_size = rows
