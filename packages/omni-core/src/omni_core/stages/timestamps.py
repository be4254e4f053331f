"""Reads Whisper's timestamp tokens. Each segment's words lie between two of them."""

from collections.abc import Sequence
from typing import NamedTuple

_WINDOW_END = 1500


class Span(NamedTuple):
    """Its times are in Whisper's steps of 20 ms."""

    first: int
    words: list[int]
    last: int


def spans_of(tokens: Sequence[int], zero: int) -> tuple[list[Span], int | None]:
    """`zero` is the token of time 0. Also gives the time from which the sound must be heard again,
    if the tokens stop inside a segment."""
    spans: list[Span] = []
    words: list[int] = []
    first, is_open = 0, False
    for token in tokens:
        if token < zero:
            words.append(token)
        elif words:
            spans.append(Span(first, words, token - zero))
            first, words, is_open = token - zero, [], False
        else:
            first, is_open = token - zero, True
    if spans and (is_open or words):
        return spans, max(spans[-1].last, 1)
    return ([Span(first, words, _WINDOW_END)] if words else spans), None
