"""Finds when each word was said, from where Whisper's cross-attention looked as it wrote it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_core.stages.transcribe.vocabulary import WordTokens
from omni_core.stages.transcribe.windows import FRAME_SECONDS, Span, Window

POSITION_SECONDS = 0.02
"""The length of audio that one of the encoder's positions stands for."""
_FRAMES_PER_POSITION = POSITION_SECONDS / FRAME_SECONDS
# These two are in frames.
_WORD_EDGE = 16
_SHORTEST_SKIP = 47


class WordPlace(NamedTuple):
    """A WordPlace is where a word lies in its window, in frames, and in which of its phrases."""

    start: float
    stop: float
    phrase: Span


def positions_of(frames: int) -> int:
    """Returns how many of the encoder's positions cover so many frames."""
    return round(frames / _FRAMES_PER_POSITION)


def token_affinities(queries: Tensor, keys: Tensor) -> NDArray[np.float32]:
    """Returns how strongly each token goes with each position, as [tokens, positions].

    The queries are [tokens, heads, dim], and the keys are [heads, positions, dim].
    """
    total = queries.new_zeros(len(queries), keys.shape[1], dtype=torch.float32)
    for head_queries, head_keys in zip(queries.unbind(1), keys, strict=True):
        weights = (head_queries.float() @ head_keys.float().T * keys.shape[2] ** -0.5).softmax(1)
        weights -= weights.mean(0)
        total += weights * (weights.square().mean(0) + 1e-24).rsqrt()
    return (total / len(keys)).cpu().numpy()


def token_boundaries(affinities: NDArray[np.float32]) -> NDArray[np.int64]:
    """Gives the positions to the tokens in order, so that their total affinity is the greatest.

    Token i gets the positions from boundary i up to boundary i + 1. This is dynamic time warping.
    """
    tokens, positions = affinities.shape
    sums = np.zeros((tokens, positions + 1))
    np.cumsum(affinities, axis=1, out=sums[:, 1:])
    entries = np.zeros_like(sums)  # The best score of the earlier tokens, by where each starts.
    best = sums[0]
    for token in range(1, tokens):
        entries[token] = best - sums[token]
        best = sums[token] + np.maximum.accumulate(entries[token])
    boundaries = np.zeros(tokens + 1, np.int64)
    boundaries[-1] = positions
    for token in range(tokens - 1, 0, -1):
        boundaries[token] = entries[token, : boundaries[token + 1] + 1].argmax()
    return boundaries


def place_words(
    words: Sequence[WordTokens], boundaries: NDArray[np.int64], window: Window
) -> list[WordPlace]:
    """Returns each word's place. The attention spills into pauses, so it is cut to one phrase."""
    phrases = window.phrases()
    starts, stops = np.array(phrases).T
    places = []
    earliest = 0
    for word in words:
        start = float(boundaries[word.start]) * _FRAMES_PER_POSITION
        stop = float(boundaries[word.stop]) * _FRAMES_PER_POSITION
        overlaps = np.minimum(stops, stop) - np.maximum(starts, start)
        earliest += int(overlaps[earliest:].argmax())
        phrase = phrases[earliest]
        start, stop = (min(max(frame, phrase.start), phrase.stop) for frame in (start, stop))
        places.append(WordPlace(start, stop, phrase))
    return places


def seconds_of(place: WordPlace, window: Window) -> tuple[float, float]:
    """Returns when a word starts and ends, in seconds of the recording."""
    skipped = int(window.places[place.phrase.start]) - place.phrase.start
    return (place.start + skipped) * FRAME_SECONDS, (place.stop + skipped) * FRAME_SECONDS


def edge_of_skipped_speech(places: Sequence[WordPlace], window: Window) -> int | None:
    """Returns a frame at one end of some speech that has no words, if the window has any.

    Whisper sometimes leaves out a sentence, or stops early. Either part alone it then writes whole.
    """
    is_skipped = window.is_speech.copy()
    for place in places:
        # The words beside a gap are stretched over it, so only their edges count.
        start, stop = int(place.start), math.ceil(place.stop)
        is_skipped[start : min(stop, start + _WORD_EDGE)] = False
        is_skipped[max(start, stop - _WORD_EDGE) : stop] = False
    written = np.flatnonzero(window.is_speech & ~is_skipped)
    bounds = np.concatenate([[-1], written, [len(window)]])
    skipped_before = np.concatenate([[0], is_skipped.cumsum()])
    sizes = skipped_before[bounds[1:]] - skipped_before[bounds[:-1] + 1]
    gap = int(sizes.argmax())
    if sizes[gap] < _SHORTEST_SKIP or not len(written):
        return None
    edge = int(bounds[gap] if gap else bounds[1])
    first = max(edge - 2 * _WORD_EDGE, _WORD_EDGE)
    last = min(edge + 2 * _WORD_EDGE, len(window) - _WORD_EDGE)
    return window.best_cut(first, last) if first <= last else None
