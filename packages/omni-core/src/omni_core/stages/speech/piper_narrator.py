"""Reads a text with a Piper voice, and makes its first sound as early as it safely can.

Two things bring that forward. The decoder works in windows, of which the first is short. And the
first words are encoded from a draft of their sentence, with two more words to look ahead to. Their
latents are then continued by those of the whole sentence, so there is no pause or seam between.
"""

from collections.abc import Iterator
from difflib import SequenceMatcher

import numpy as np
import torch

from omni_core.media.samples import Samples
from omni_core.stages.speech.piper_voice import CONTEXT, MAX_WINDOW, Latents, PiperModel
from omni_core.stages.speech.reading import BaseNarrator
from omni_core.stages.speech.script import ScriptLine

_FIRST_WINDOW = 40
"""How many frames are decoded first. A frame is 256 samples, so this is about half a second."""
_FIRST_SLOW_WINDOW = 256
"""The same for a slow voice, which would not decode the next window before a short one ended."""
_KNEE = 0.8


class PiperNarrator(BaseNarrator):
    """A PiperNarrator reads one sample's text with one speaker of a Piper voice."""

    def __init__(self, model: PiperModel, speaker: int | None, seed: int) -> None:
        self.sample_rate = model.sample_rate
        self.language = model.language
        self._model = model
        self._speaker = model.default_speaker if speaker is None else speaker
        self._generator = torch.Generator().manual_seed(seed)
        self._total_frames = 0
        # These three are about the phrase that is being said.
        self._settled_phonemes: list[str] = []
        self._settled_latents: Latents | None = None
        self._frames_decoded = 0

    def say(self, text: str, speed: float) -> Iterator[Samples]:
        for phonemes in self._model.phrases(text):
            latents = self._encode(phonemes, len(phonemes), speed)
            yield from self._decode(latents, latents.frames)
            self._settled_phonemes, self._settled_latents, self._frames_decoded = [], None, 0

    def say_draft(self, draft: ScriptLine, speed: float) -> Iterator[Samples]:
        phrases = self._model.phrases(draft.text)
        earlier_phrases = self._model.phrases(draft.previous_text)
        if self._model.is_slow or not (phrases and earlier_phrases):
            return
        phonemes = phrases[0]
        settled = _common_words(phonemes, earlier_phrases[0])
        if settled <= _position_after(self._settled_phonemes, phonemes):
            return
        latents = self._encode(phonemes, settled, speed)
        self._settled_phonemes, self._settled_latents = phonemes[:settled], latents
        # The sound of the last frames depends on those that are still to come.
        if latents.frames - CONTEXT - self._frames_decoded >= _FIRST_WINDOW:
            yield from self._decode(latents, latents.frames - CONTEXT)

    def _encode(self, phonemes: list[str], count: int, speed: float) -> Latents:
        """Returns the latents of the first `count` phonemes, keeping those already settled."""
        model = self._model
        latents, durations = model.encode(phonemes, self._speaker, speed, self._generator)
        if count < len(phonemes):
            latents = latents.cut(0, model.frames_of(phonemes[:count], durations))
        if self._settled_latents is None:
            return latents
        repeated = phonemes[: _position_after(self._settled_phonemes, phonemes)]
        return self._settled_latents.continued(latents, model.frames_of(repeated, durations))

    def _decode(self, latents: Latents, end: int) -> Iterator[Samples]:
        """Yields the sound up to a frame. Windows grow, as each is decoded while others play."""
        least = _FIRST_SLOW_WINDOW if self._model.is_slow else _FIRST_WINDOW
        while (start := self._frames_decoded) < end:
            window = min(max(2 * self._total_frames, least), MAX_WINDOW)
            # A short remainder joins its window, unless a listener is waiting for the first sound.
            longest = window + CONTEXT if self._total_frames else window
            self._frames_decoded = end if end - start < longest else start + window
            self._total_frames += self._frames_decoded - start
            sound = self._model.decode(latents, start, self._frames_decoded)
            yield _limit(sound * self._model.gain(self._speaker))


def _word_starts(phonemes: list[str]) -> list[int]:
    return [0, *(index + 1 for index, phoneme in enumerate(phonemes) if phoneme == " ")]


def _common_words(first: list[str], second: list[str]) -> int:
    """Returns how many phonemes there are in the whole words that both start with."""
    starts = [start for start in _word_starts(first) if start < len(second)]
    return max(start for start in starts if first[:start] == second[:start])


def _position_after(said: list[str], phonemes: list[str]) -> int:
    """Returns where a phrase goes on, after words that were said from an earlier draft of it."""
    if phonemes[: len(said)] == said:
        return len(said)

    # A later word has changed how one of them is stressed or pronounced.
    def similarity(end: int) -> float:
        return SequenceMatcher(None, said, phonemes[:end], autojunk=False).ratio()

    return max([*_word_starts(phonemes), len(phonemes)], key=similarity)


def _limit(sound: Samples) -> Samples:
    """Bends the rare peaks above the knee, so that they stay within 1 without clipping."""
    excess = np.maximum(np.abs(sound) - _KNEE, 0)
    bent = (1 - _KNEE) * np.tanh(excess / (1 - _KNEE))
    limited: Samples = np.clip(sound - np.sign(sound) * (excess - bent), -1, 1)
    return limited
