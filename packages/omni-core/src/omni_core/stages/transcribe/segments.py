"""Turns the tokens that Whisper wrote for a window into timed words and segments."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

from omni_core.api import Word
from omni_core.stages.transcribe.alignment import WordPlace, seconds_of
from omni_core.stages.transcribe.vocabulary import WordTokens
from omni_core.stages.transcribe.windows import Window

_LONG_PAUSE_SECONDS = 1.0
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u06d4\u0964]\W*$")
_ABBREVIATION = re.compile(r"\s*([A-Z][a-z]{0,3}|\w\.\w(\.\w)*|vs)\.")


def compression_ratio(text: str) -> float:
    """Returns how many times smaller a text becomes when compressed, as Whisper measures it."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))


def timed_words(
    words: Sequence[WordTokens],
    places: Sequence[WordPlace],
    log_probabilities: Sequence[float],
    window: Window,
) -> list[Word]:
    """Returns the words with their times, and the mean probability of each one's tokens."""
    timed = []
    for word, place in zip(words, places, strict=True):
        start, end = seconds_of(place, window)
        probabilities = [math.exp(value) for value in log_probabilities[word.start : word.stop]]
        probability = sum(probabilities) / len(probabilities)
        timed.append(
            Word(start=round(start, 3), end=round(end, 3), text=word.text, probability=probability)
        )
    return timed


def sentences(words: Sequence[Word]) -> Iterator[slice]:
    """Divides words after each sentence, and at each long pause."""
    start = 0
    for stop, (word, following) in enumerate(pairwise(words), 1):
        pause = following.start - word.end
        # "Dr." and "Rome." look alike, but a speaker pauses after a sentence.
        ends_sentence = _SENTENCE_END.search(word.text) and (
            pause > 0 or not _ABBREVIATION.fullmatch(word.text)
        )
        if ends_sentence or pause >= _LONG_PAUSE_SECONDS:
            yield slice(start, stop)
            start = stop
    yield slice(start, len(words))
