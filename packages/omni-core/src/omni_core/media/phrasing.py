"""Divides a transcript into the pieces that a subtitle keeps whole, and rates each break."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from omni_core.api import Segment
from omni_core.media.function_words import TITLES, leading_words

LINE_WIDTH = 42
LONG_PAUSE_SECONDS = 1.5
"""No cue spans a pause of this length."""

_SLOWEST_CHARACTERS_A_SECOND = 5
_SHORT_SEGMENT_SECONDS = 6
_FRAGMENT_WIDTH = 6
"""A word that is wider than a line is cut into fragments of about this width."""

# A no-break space, as French has before "?", stays inside its piece.
_SPACED_RUN = re.compile(r"(?:\S|[\u00a0\u202f])+")
_CLOSERS = "\"'\u201c\u201d\u2019\u00ab\u00bb)]\u300d\u300f\uff09 \u00a0\u202f"
_SENTENCE_ENDS = tuple(".!?\u2026\u3002\uff01\uff1f\u061f\u06d4\u0964")
_CLAUSE_ENDS = tuple(",;:-\u2013\u2014\u3001\uff0c\uff1b\uff1a\u060c\u061b")
_INITIALS = re.compile(r"(?:[A-HJ-Z]\.|(?:\w\.){2,})")

_KANA = re.compile("[\u3040-\u30ff]")
_HAN = re.compile("[\u3400-\u9fff]")
_THAI = re.compile("[\u0e00-\u0e7f]")
_UNSPACED_SCRIPTS = {_KANA: "japanese", _HAN: "simplified_chinese", _THAI: "thai"}
"""By a script, the name of BudouX's model for it."""


class Boundary(IntEnum):
    """A Boundary is a kind of place between two pieces. Its value is the cost of breaking there."""

    SENTENCE = 0
    CLAUSE = 2
    PHRASE = 5
    """Before an article, a preposition or a conjunction."""
    WORD = 8
    INSIDE_PHRASE = 20
    """After an article, a preposition, a conjunction or a title."""
    INSIDE_WORD = 30


@dataclass
class Piece:
    """A Piece is text that is never divided: usually a word, with its punctuation."""

    text: str
    """It starts with a space if there is one before it."""
    start: float
    end: float
    boundary: Boundary = Boundary.WORD
    """What lies between it and the next piece."""


def pieces_of(segments: Iterable[Segment]) -> list[Piece]:
    """Returns the pieces in order. None is wider than a line, and their starts never go back."""
    pieces = []
    for segment in segments:
        words = _attach_punctuation(_words_of(segment))
        _rate_boundaries(words, segment.language)
        for word in words:
            pieces += _fit_to_line(word)
    latest_start = 0.0
    for piece in pieces:
        piece.start = latest_start = max(piece.start, latest_start)
        piece.end = max(piece.end, piece.start)
    return pieces


def width_of(text: str) -> int:
    """Returns the room that text takes in a line, where a wide character counts twice."""
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in text)


def has_words(text: str) -> bool:
    """Returns whether text has a letter, a digit or a pictograph, such as a musical note."""
    return any(char.isalnum() or unicodedata.category(char) == "So" for char in text)


def _words_of(segment: Segment) -> Iterator[Piece]:
    """Yields a segment's words as a reader sees them, which may differ from those it has timed."""
    text, times = _timed_characters(segment)
    cuts = _unspaced_word_starts(text)
    for index, (earlier, later) in enumerate(pairwise(times), 1):
        if later[0] - earlier[1] >= LONG_PAUSE_SECONDS:
            cuts.add(index)
    for run in _SPACED_RUN.finditer(text):
        inner_cuts = [index for index in range(run.start() + 1, run.end()) if index in cuts]
        for first, last in pairwise([run.start(), *inner_cuts, run.end()]):
            has_space = text[first - 1].isspace() if first else not _is_unspaced(text[0])
            spoken = [times[index] for index in range(first, last) if has_words(text[index])]
            spoken = spoken or [times[first]]
            yield Piece(" " * has_space + text[first:last], spoken[0][0], spoken[-1][1])


def _timed_characters(segment: Segment) -> tuple[str, list[tuple[float, float]]]:
    """Returns a segment's text, and the start and end of the word that each character is in."""
    text = "".join(word.text for word in segment.words)
    if text.split() == segment.text.split():
        times = [(word.start, word.end) for word in segment.words for _ in word.text]
    else:
        # It has no words, or its text has been edited, so it is taken to be said at an even pace.
        text = segment.text.rstrip()
        longest = max(len(text) / _SLOWEST_CHARACTERS_A_SECOND, _SHORT_SEGMENT_SECONDS)
        indent = len(text) - len(text.lstrip())
        pace = min(segment.end - segment.start, longest) / max(len(text) - indent, 1)
        edges = [segment.start + pace * max(index - indent, 0) for index in range(len(text) + 1)]
        times = list(pairwise(edges))
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), times  # NUL would end a player's reading.


def _unspaced_word_starts(text: str) -> set[int]:
    """Returns the positions at which words start in Japanese, Chinese or Thai."""
    for script, language in _UNSPACED_SCRIPTS.items():
        if script.search(text):
            starts = accumulate(map(len, _parser(language).parse(text)[:-1]))
            # The models also cut inside Latin words and numbers.
            return {start for start in starts if _is_unspaced(text[start - 1 : start + 1])}
    return set()


@cache
def _parser(language: str) -> Any:
    import budoux

    return getattr(budoux, f"load_default_{language}_parser")()


def _is_unspaced(text: str) -> bool:
    return any(script.search(text) for script in _UNSPACED_SCRIPTS)


def _attach_punctuation(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins each lone mark to the word that it belongs to. With no word, nothing is left."""
    words: list[Piece] = []
    opening = ""
    for piece in pieces:
        if has_words(piece.text):
            words.append(Piece(opening + piece.text, piece.start, piece.end))
            opening = ""
        elif opening or not words or unicodedata.category(piece.text[-1]) in ("Ps", "Pi", "Sc"):
            opening += piece.text
        else:
            words[-1].text += piece.text
    if words:
        words[-1].text += opening
    return words


def _rate_boundaries(words: Sequence[Piece], language: str | None) -> None:
    leading = leading_words(language)
    for word, following in zip(words, [*words[1:], None], strict=False):
        text = word.text.strip()
        ending = text.rstrip(_CLOSERS)
        next_text = following.text.strip() if following else ""
        if text.lower() in leading or text in TITLES:
            word.boundary = Boundary.INSIDE_PHRASE
        elif following and _INITIALS.fullmatch(text):
            word.boundary = Boundary.WORD
        elif ending.endswith(_SENTENCE_ENDS) and not next_text[:1].islower():
            word.boundary = Boundary.SENTENCE
        elif ending.endswith(_SENTENCE_ENDS + _CLAUSE_ENDS) or following is None:
            word.boundary = Boundary.CLAUSE
        elif following.text.startswith(" ") and _THAI.match(next_text):
            word.boundary = Boundary.CLAUSE  # Thai has spaces where others have punctuation.
        elif next_text.lower() in leading:
            word.boundary = Boundary.PHRASE


def _fit_to_line(word: Piece) -> list[Piece]:
    """Returns the word, or if it is wider than a line, fragments that share its time."""
    if width_of(word.text.strip()) <= LINE_WIDTH:
        return [word]
    texts = [""]
    for character in word.text:
        width = width_of(texts[-1])
        # A fragment starts with a letter where it can, so accents and punctuation stay in place.
        if width >= LINE_WIDTH - 1 or (width >= _FRAGMENT_WIDTH and character.isalnum()):
            texts.append("")
        texts[-1] += character
    pace = (word.end - word.start) / len(texts)
    fragments = [
        Piece(text, word.start + index * pace, word.start + (index + 1) * pace)
        for index, text in enumerate(texts)
    ]
    for fragment in fragments:
        if fragment.text[-1].isalnum():
            fragment.boundary = Boundary.INSIDE_WORD
    fragments[-1].boundary = word.boundary
    return fragments
