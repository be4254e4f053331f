"""Compiles the grammars that hold an answer to a form, with llguidance."""

import json
import threading
from collections.abc import Collection, Mapping
from typing import Any

from omni_core.api import InputError
from omni_core.stages.text.matcher import GrammarMatcher

_SPACING = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}


def json_expression(schema: Mapping[str, Any], *, strict: bool) -> str:
    """Returns the Lark expression for JSON that fits a schema, or refuses the schema."""
    options = _SPACING | {"lenient": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


class GrammarCompiler:
    """A GrammarCompiler compiles Lark grammars for one model's tokens. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: Any = None

    def check(self, grammar: str) -> None:
        """Refuses a grammar that cannot be compiled."""
        self.matcher(grammar)

    def matcher(self, grammar: str) -> GrammarMatcher:
        """Returns a new matcher, at the start of the grammar."""
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokens(), grammar, log_level=0)
        if matcher.is_error():
            raise InputError(f"This schema is not supported: {matcher.get_error()}")
        return GrammarMatcher(matcher)

    def accepts(self, grammar: str, text: str) -> bool:
        """Returns whether the whole of a text follows the grammar."""
        matcher = self.matcher(grammar)
        try:
            matcher.consume(self._tokens().tokenize_str(text))
        except InputError:
            return False
        return matcher.is_complete

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for. A special token gives its name."""
        return bytes(self._tokens().decode_bytes([token]))

    def _tokens(self) -> Any:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, len(self._tokenizer))
                self._vocabulary = from_tokenizer(self._tokenizer, size, self._end_tokens)
            return self._vocabulary
