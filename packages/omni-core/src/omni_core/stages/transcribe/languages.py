"""Tells a window's language, and finds where it changes.

Whisper writes a window in one language, and drops or translates speech in any other. Its first step
gives the language. Run on one passage's share of the encoded audio, that step gives the passage's.
So a change of language is found without encoding anything twice.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from omni_core.stages.transcribe.alignment import positions_of
from omni_core.stages.transcribe.windows import Span, Window

MAX_PASSAGES = 20

_SHORTEST_PASSAGE = 47  # In frames, which is 1.5 s.
_PAUSE_SHARE = 0.3
_PRIOR_LOG_ODDS = math.log(10)
"""How much likelier the language so far is than another. A short phrase alone may be misjudged."""
_UNLIKELY_LOG_PROBABILITY = math.log(0.2)
"""A needless cut costs only time, since each part's language is then detected afresh."""


def passages_of(window: Window) -> list[Span]:
    """Joins a window's phrases until each is long enough to have a language. One alone is none."""
    passages: list[Span] = []
    for phrase in window.phrases():
        is_open = passages and passages[-1].stop - passages[-1].start < _SHORTEST_PASSAGE
        if is_open or len(passages) == MAX_PASSAGES:
            passages[-1] = Span(passages[-1].start, phrase.stop)
        else:
            passages.append(phrase)
    return passages if len(passages) > 1 else []


def passage_blocks(
    window: Window, passages: Sequence[Span], blocks: Sequence[int], block_tokens: int
) -> list[list[int]]:
    """Returns the window's blocks for each passage, with its own in place of the other speech.

    The pauses and both ends stay, since attention that has nothing to look for rests there.
    """
    has_speech = np.zeros(len(blocks) * block_tokens, np.bool_)
    for phrase in window.phrases():
        has_speech[positions_of(phrase.start) : positions_of(phrase.stop)] = True
    stays = has_speech.reshape(len(blocks), -1).mean(axis=1) <= 1 - _PAUSE_SHARE
    stays[[0, -1]] = True
    rows = []
    for passage in passages:
        first, stop = (positions_of(frame) // block_tokens for frame in passage)
        own = blocks[first : max(stop, first + 1)]
        rows.append([blocks[i] if stays[i] else own[i % len(own)] for i in range(len(blocks))])
    return rows


def likeliest(log_probabilities: Tensor, language_so_far: int | None) -> int:
    """Returns the index of a window's language. `language_so_far` is an index too."""
    scores = log_probabilities.clone()
    if language_so_far is not None:
        scores[language_so_far] += _PRIOR_LOG_ODDS
    return int(scores.argmax())


def first_change(passages: Sequence[Span], log_probabilities: Tensor, language: int) -> int | None:
    """Returns a frame between a passage in the window's language and one in another, if any is.

    `log_probabilities` are [passages, languages].
    """
    own_languages = log_probabilities.argmax(dim=1)
    is_unlikely = log_probabilities[:, language] < _UNLIKELY_LOG_PROBABILITY
    is_foreign = is_unlikely & (own_languages != language)
    if not is_foreign.any():
        return None
    # The other language goes on for as long as it is the likelier of the two.
    clear = is_foreign.tolist().index(True)
    other = own_languages[clear]
    is_other = (log_probabilities[:, other] > log_probabilities[:, language]).tolist()
    changes = [i for i in range(1, len(passages)) if is_other[i] != is_other[i - 1]]
    if not changes:
        return None
    after = min(changes, key=lambda i: abs(i - 0.5 - clear))
    return (passages[after - 1].stop + passages[after].start) // 2
