"""Turns a request's texts into tokens, and refuses or cuts those that are too long."""

import threading
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from tokenizers import normalizers

from omni_core.api import InputError
from omni_core.checkpoints.sentence_model import SentenceModel
from omni_core.plugin.errors import ContextLengthError, unknown

_TEXTS_AT_ONCE = 32
"""A long request holds the tokenizer for only this many texts at a time."""
_USUAL_PROMPTS = {"query": "", "document": ""}
"""sentence-transformers gives every model these names."""
_MOST_ADDED_TOKENS = 8


class TokenizedText(NamedTuple):
    """A TokenizedText is one input of the model, with its prompt and special tokens."""

    ids: list[int]
    type_ids: list[int] | None
    pooled_from: int
    """The pooling leaves out this many tokens at the start."""
    is_cut: bool


class TextTokenizer:
    """A TextTokenizer prepares texts as sentence-transformers does. Any thread may use it."""

    def __init__(self, tokenizer: Any, steps: SentenceModel, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.prompts = _USUAL_PROMPTS | {
            name: prompt or "" for name, prompt in steps.prompts.prompts.items()
        }
        self._default_prompt_name = steps.prompts.default_prompt_name
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # A call sets the tokenizer's own truncation.
        if steps.transformer.do_lower_case:
            _add_lower_casing(tokenizer)
        self._pooled_from = {
            prompt: self._length_of_prompt(prompt)
            for prompt in self.prompts.values()
            if prompt and not steps.pooling.include_prompt
        }

    def prompt_named(self, name: str | None) -> str:
        """Returns the text of one of the model's prompts, or of its default one."""
        name = self._default_prompt_name if name is None else name
        if name is not None and name not in self.prompts:
            raise unknown("`prompt_name`", name, self.prompts)
        return "" if name is None else self.prompts[name]

    def check(self, texts: Sequence[str], prompt: str, truncate: bool) -> None:
        """Refuses what `tokenize` would, but spares most texts from being tokenized twice."""
        doubtful = []
        for index, text in enumerate(texts):
            try:
                size = len((prompt + text).encode())
            except UnicodeEncodeError:
                raise InputError(
                    f"Text {index} has half of a surrogate pair. Cut text between characters."
                ) from None
            may_be_too_long = size + _MOST_ADDED_TOKENS > self.max_tokens and not truncate
            if may_be_too_long or not text.strip():
                doubtful.append(index)
        for start in range(0, len(doubtful), _TEXTS_AT_ONCE):
            self._tokenize(texts, doubtful[start : start + _TEXTS_AT_ONCE], prompt, truncate)

    def tokenize(
        self, texts: Sequence[str], prompt: str, truncate: bool
    ) -> Iterator[list[TokenizedText]]:
        """Yields the texts' tokens in order, for some texts at a time."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            indices = range(start, min(start + _TEXTS_AT_ONCE, len(texts)))
            yield self._tokenize(texts, indices, prompt, truncate)

    def _tokenize(
        self, texts: Sequence[str], indices: Sequence[int], prompt: str, truncate: bool
    ) -> list[TokenizedText]:
        inputs = [prompt + texts[index] for index in indices]
        pooled_from = self._pooled_from.get(prompt, 0)
        tokenized = []
        for index, text, (ids, type_ids) in zip(indices, inputs, self._encode(inputs), strict=True):
            is_too_long = len(ids) > self.max_tokens
            if is_too_long and not truncate:
                raise ContextLengthError(
                    f"Text {index} has {len(ids)} tokens, and the model reads {self.max_tokens}. "
                    "Split it, or set `truncate` to embed only what fits."
                )
            if is_too_long:  # The tokenizer knows which end to cut, and which tokens must stay.
                ((ids, type_ids),) = self._encode([text], self.max_tokens)
            if len(ids) <= pooled_from:
                raise InputError(f"Text {index} has no tokens to embed. Leave it out.")
            tokenized.append(TokenizedText(ids, type_ids, pooled_from, is_too_long))
        return tokenized

    def _encode(
        self, texts: list[str], max_length: int | None = None
    ) -> list[tuple[list[int], list[int] | None]]:
        with self._lock:
            encoded = self._tokenizer(
                texts,
                truncation=max_length is not None,
                max_length=max_length,
                return_attention_mask=False,
                verbose=False,
            )
        type_ids = encoded.get("token_type_ids") or repeat(None)
        return list(zip(encoded["input_ids"], type_ids, strict=False))

    def _length_of_prompt(self, prompt: str) -> int:
        ((ids, _),) = self._encode([prompt])
        ends_in_special_token = bool(ids) and ids[-1] in self._tokenizer.all_special_ids
        return len(ids) - 1 if ends_in_special_token else len(ids)


def _add_lower_casing(tokenizer: Any) -> None:
    """Lowers the case inside the tokenizer, which leaves special tokens such as [SEP] alone."""
    if not tokenizer.is_fast:
        raise InputError(
            "The model sets `do_lower_case`, which omni applies only to a fast tokenizer. Add its "
            "tokenizer.json."
        )
    backend = tokenizer.backend_tokenizer
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
