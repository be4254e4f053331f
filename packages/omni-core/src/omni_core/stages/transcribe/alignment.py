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
_FRAMES_PER_TOKEN = 11  # At the slowest.
# These three are in frames.
_SHORTEST_SKIP = 40
_CUT_REACH = 32
_SHORTEST_PART = 16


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


def edge_of_skipped_speech(
    words: Sequence[WordTokens], places: Sequence[WordPlace], window: Window
) -> int | None:
    """Returns a frame at one end of some speech that has no words, if the window has any.

    Whisper sometimes leaves out a sentence, or stops early. Either part alone it then writes whole.
    The words beside such a gap are stretched over it, so they count only for the time they need.
    """
    speech_before = np.concatenate([[0], window.is_speech.cumsum()])
    gaps = []  # Each is its frames of speech that no word accounts for, and one of its edges.
    start = needed = 0
    for word, place in zip(words, places, strict=True):
        longest = _FRAMES_PER_TOKEN * (word.stop - word.start + 1)
        if place.stop - place.start > longest:
            needed += longest
            continue
        stop = int(place.start)
        gaps.append((speech_before[stop] - speech_before[start] - needed, start or stop))
        start, needed = math.ceil(place.stop), 0
    gaps.append((speech_before[-1] - speech_before[start] - needed, start or len(window) // 2))
    skipped, edge = max(gaps)
    first = max(edge - _CUT_REACH, _SHORTEST_PART)
    last = min(edge + _CUT_REACH, len(window) - _SHORTEST_PART)
    return window.best_cut(first, last) if skipped >= _SHORTEST_SKIP and first <= last else None
