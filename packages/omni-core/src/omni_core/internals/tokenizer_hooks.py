"""Intercepts what a transformers tokenizer is asked to encode."""

from collections.abc import Callable
from typing import Any

Encode = Callable[..., Any]


def wrap_encoding(tokenizer: Any, wrap: Callable[[Encode], Encode]) -> None:
    """Replaces the method in which calling this tokenizer, `encode` and chat templates all end.

    `wrap` is given the stock method. That takes a text or a list of texts, and keywords that
    include `add_special_tokens`, `truncation_strategy` and `max_length`.
    """
    tokenizer._encode_plus = wrap(tokenizer._encode_plus)
