"""Applies a chat template so that only the template writes the model's control tokens."""

import re
import secrets
from collections.abc import Mapping
from typing import Any


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._controls = {token.content: number for number, token in added if token.special}
        names = sorted(self._controls, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def tokens(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """A control token's name in a message is spelt out, as any other text."""
        mark = secrets.token_hex(16)
        arguments = {"add_generation_prompt": True, **variables, "tokenize": False}
        text = self._tokenizer.apply_chat_template(self._broken(messages, mark), **arguments)
        if mark not in text:
            return self._encoded(text)
        found = []
        for place, piece in enumerate(self._pattern.split(text)):
            if place % 2:
                found.append(self._controls[piece])
            else:
                found += self._encoded(piece.replace(mark, ""), split_special_tokens=True)
        return found

    def _broken(self, value: Any, mark: str) -> Any:
        """With the mark inside each control token's name."""
        if isinstance(value, str):
            return self._pattern.sub(lambda name: name[0][0] + mark + name[0][1:], value)
        if isinstance(value, Mapping):
            return {key: self._broken(own, mark) for key, own in value.items()}
        return [self._broken(own, mark) for own in value] if isinstance(value, list) else value

    def _encoded(self, text: str, **options: bool) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)
        return list(ids)
