"""Knows Whisper's control tokens, and turns its text tokens into words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from omni_core.api import InputError
from omni_core.plugin.errors import unknown

_MAX_CHARACTERS_PER_TOKEN = 64
_TIMESTAMP_TOKENS = 1501
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@dataclass(frozen=True)
class Conditions:
    """Conditions are the tokens that tell Whisper what to write."""

    prompt: tuple[int, ...]
    language: int | None
    """The language's token, or None to detect the language."""
    task: int | None
    """The task's token. A model that knows only English takes neither a task nor a language."""


class WordTokens(NamedTuple):
    """WordTokens are a word's text, and which tokens of its window spell it."""

    text: str
    start: int
    stop: int


class Vocabulary:
    """A Vocabulary has the meaning of one Whisper model's tokens."""

    def __init__(self, tokenizer: Any, generation_config: Any, text_positions: int) -> None:
        self._tokenizer = tokenizer
        self._config = config = generation_config
        self._prompt_limit = text_positions // 2 - 1
        self.languages: dict[str, int] = {
            token.strip("<|>"): index
            for token, index in (getattr(config, "lang_to_id", None) or {}).items()
        }
        """By a language's code, its token. It is empty if the model knows only English."""
        self._language_codes = {token: code for code, token in self.languages.items()}
        self._tasks: dict[str, int | None] = (
            config.task_to_id if self.languages else {"transcribe": None}
        )
        self.start_token: int = config.decoder_start_token_id
        self.no_speech_token: int = config.no_timestamps_token_id - 1
        self.end_tokens: frozenset[int] = frozenset(np.ravel(config.eos_token_id).tolist())
        controls = range(self.start_token, config.no_timestamps_token_id + 1 + _TIMESTAMP_TOKENS)
        self.never_written: list[int] = [*(config.suppress_tokens or ()), *controls]
        self.never_first: list[int] = list(config.begin_suppress_tokens or ())
        self.default_language, self._default_task = self._configured_defaults()

    def _configured_defaults(self) -> tuple[str | None, str]:
        """Returns the language and task that a fine-tuned model's generation config names."""
        language = getattr(self._config, "language", None)
        task = getattr(self._config, "task", None)
        if language is None and task is None:  # Older checkpoints name them by their tokens.
            forced = dict(getattr(self._config, "forced_decoder_ids", None) or ())
            task_names = {token: name for name, token in self._tasks.items()}
            language = self._language_codes.get(forced.get(1, -1))
            task = task_names.get(forced.get(2, -1))
        if isinstance(language, list):  # transformers takes one for each sound in a batch.
            language = language[0]
        return language, task or "transcribe"

    def conditions(self, language: object, task: object, prompt: str | None) -> Conditions:
        """Returns the tokens for a request's options, or refuses those that the model lacks."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language = self.default_language if language is None else language
        code = str(language).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(code, code.replace("_", "-").partition("-")[0])
        detects = language is None or code == "auto"
        known_codes = list(self.languages) or ["en"]
        if not detects and code not in known_codes:
            raise unknown("language", language, known_codes)
        task_name = self._default_task if task is None else str(task)
        if task_name not in self._tasks:
            raise unknown("task", task_name, self._tasks)
        return Conditions(
            self._encode_prompt(prompt),
            None if detects else self.languages.get(code),
            self._tasks[task_name],
        )

    def _encode_prompt(self, prompt: str | None) -> tuple[int, ...]:
        if not prompt or not prompt.strip():
            return ()
        limit = self._prompt_limit
        # Whatever is cut here is too long anyway, and would only be slow to tokenise.
        text = prompt.strip()[: limit * _MAX_CHARACTERS_PER_TOKEN]
        text = " " + text.encode(errors="replace").decode()
        ids = []
        for piece in re.split(r"(?<=<\|)", text):  # So that "<|de|>" is not a control token.
            ids += self._tokenizer.encode(piece, add_special_tokens=False)
        if len(ids) > limit:
            raise InputError(f"Whisper's prompt can have at most {limit} tokens. Shorten it.")
        return (self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids)

    def prefix(self, conditions: Conditions, language: int | None) -> list[int]:
        """Returns the tokens from which a window's text goes on."""
        controls = (
            self.start_token,
            language,
            conditions.task,
            self._config.no_timestamps_token_id,
        )
        return [*conditions.prompt, *(token for token in controls if token is not None)]

    def language_name(self, token: int | None) -> str:
        """Returns a language's English name."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        code = self._language_codes.get(token or -1, "en")
        name: str = LANGUAGES.get(code, code)
        return name

    def text(self, tokens: Sequence[int]) -> str:
        """Returns what text tokens spell."""
        text: str = self._tokenizer.backend_tokenizer.decode(list(tokens))
        return text

    def words(self, tokens: Sequence[int]) -> list[WordTokens]:
        """Divides tokens into words, which keep their punctuation and the space before them.

        In a script that has no spaces, each token that starts with a whole letter starts a word.
        """
        words: list[WordTokens] = []
        start = 0
        for stop in range(1, len(tokens) + 1):
            piece = self.text(tokens[start:stop])
            if piece.endswith("\ufffd") and stop < len(tokens):  # A character's bytes go on.
                continue
            if words and not _starts_word(words[-1].text, piece):
                words[-1] = WordTokens(words[-1].text + piece, words[-1].start, stop)
            else:
                words.append(WordTokens(piece, start, stop))
            start = stop
        return words


def _starts_word(previous: str, piece: str) -> bool:
    if not any(character.isalnum() for character in previous):  # It is an opening mark.
        return False
    if piece[:1].isspace():
        return piece.strip() not in ("?", "!", ":", ";", "\u00bb", "%")  # French spaces these.
    return piece[:1].isalpha() and (_is_unspaced(piece[0]) or _is_unspaced(previous[-1]))


def _is_unspaced(character: str) -> bool:
    name = unicodedata.name(character, "")
    return name.startswith((*_UNSPACED_SCRIPTS, "IDEOGRAPHIC", "FULLWIDTH"))
