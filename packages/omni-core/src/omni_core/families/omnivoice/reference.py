"""Turns a recording into OmniVoice's prompt for its voice, and remembers the last few."""

import hashlib
import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from omni_core.api import Audio, InputError
from omni_core.media.audio import Samples, first_rate, read_audio

MIN_SECONDS, MAX_SECONDS = 0.5, 300
MAX_TRANSCRIBED_SECONDS = 60
"""With its transcript, a recording cannot be cut."""
KEPT = 32

_SILENCE = 1e-3
_SILENT = "The reference recording is silent. Give 3 to 10 seconds of speech."


class References:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._kept: dict[tuple[bytes, int, str | None], Any] = {}

    def prompt(self, source: object, text: str | None, hear: Callable[[Audio], str]) -> Any:
        """With no `text`, `hear` is given the prepared waveform that the codec then gets."""
        model, most = self._model, MAX_TRANSCRIBED_SECONDS if text else MAX_SECONDS
        samples, rate = _read(source, model.sampling_rate, most)
        key = hashlib.sha256(samples.tobytes()).digest(), rate, text
        self._kept[key] = self._kept.pop(key, None) or self._prepare((samples, rate), text, hear)
        if len(self._kept) > KEPT:
            del self._kept[next(iter(self._kept))]
        return self._kept[key]

    def _prepare(self, sound: object, text: str | None, hear: Callable[[Audio], str]) -> Any:
        def transcribe(prepared: tuple[Samples, int]) -> str:
            if heard := hear(Audio(sample=0, waveform=prepared[0], sample_rate=prepared[1])):
                return heard
            raise InputError(
                "No words were heard in the reference recording. Give one of speech, or its "
                "transcript as `ref_text`."
            )

        # In place of the makers' own Whisper.
        vars(self._model).update(transcribe=transcribe, load_asr_model=lambda: None)
        try:
            return self._model.create_voice_clone_prompt(sound, text)
        except ValueError as error:
            if "empty after silence removal" in str(error):
                raise InputError(_SILENT) from error
            raise
        finally:
            del vars(self._model)["transcribe"], vars(self._model)["load_asr_model"]


def _read(source: object, wanted: int, most: int) -> tuple[Samples, int]:
    """Only a usual rate is left to the makers' resampler, whose filter for an odd one is huge."""
    rate = first_rate(source) or wanted
    rate = rate if math.gcd(rate, wanted) >= 50 else wanted
    blocks, length = [], 0
    with closing(read_audio(source, rate)) as reading:
        for block in reading:
            blocks.append(block)
            if (length := length + len(block)) > most * rate:
                raise InputError(f"The reference recording is over {most} s. Give 3 to 10 s of it.")
    if length < MIN_SECONDS * rate:
        raise InputError(f"The reference recording is under {MIN_SECONDS} s. Give 3 to 10 s.")
    if np.ptp(samples := np.concatenate(blocks)) < _SILENCE:  # The makers would amplify its hiss.
        raise InputError(_SILENT)
    return samples, rate
