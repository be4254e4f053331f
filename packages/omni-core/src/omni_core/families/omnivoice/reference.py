"""Turns a recording into OmniVoice's prompt for its voice, and remembers the last few."""

import hashlib
import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from cachetools import LRUCache

from omni_core.api import Audio, InputError
from omni_core.media.audio import first_rate, read_audio
from omni_core.media.samples import Samples

MIN_SECONDS = 0.5
MAX_SECONDS = 300
MAX_SECONDS_WITH_TEXT = 60
"""The limit for a recording that comes with its transcript, and so cannot be cut."""
CACHED_PROMPTS = 32

_SILENT_AMPLITUDE = 1e-3
_MIN_COMMON_DIVISOR = 50  # The makers' resampler needs a huge filter for rates that share less.
_SILENT_MESSAGE = "The reference recording is silent. Give 3 to 10 seconds of speech."

Transcribe = Callable[[Audio], str]


class VoicePromptCache:
    """Makes the model's voice-cloning prompts, and caches them by their recording and text."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._prompts: LRUCache[tuple[bytes, int, str | None], Any] = LRUCache(CACHED_PROMPTS)

    def prompt(self, source: object, text: str | None, transcribe: Transcribe) -> Any:
        """Returns the prompt for the voice in a recording, whose transcript is `text`.

        Without `text`, it calls `transcribe` on the same prepared waveform that the codec gets.
        """
        max_seconds = MAX_SECONDS_WITH_TEXT if text else MAX_SECONDS
        samples, rate = _read(source, self._model.sampling_rate, max_seconds)
        key = hashlib.sha256(samples.tobytes()).digest(), rate, text
        if key not in self._prompts:
            self._prompts[key] = self._make_prompt((samples, rate), text, transcribe)
        return self._prompts[key]

    def _make_prompt(self, sound: object, text: str | None, transcribe: Transcribe) -> Any:
        def transcribe_prepared(prepared: tuple[Samples, int]) -> str:
            waveform, rate = prepared
            transcript = transcribe(Audio(sample=0, waveform=waveform, sample_rate=rate))
            if not transcript:
                raise InputError(
                    "No words were heard in the reference recording. Give one of speech, or its "
                    "transcript as `ref_text`."
                )
            return transcript

        # These replace the makers' own Whisper.
        vars(self._model).update(transcribe=transcribe_prepared, load_asr_model=lambda: None)
        try:
            return self._model.create_voice_clone_prompt(sound, text)
        except ValueError as error:
            if "empty after silence removal" in str(error):
                raise InputError(_SILENT_MESSAGE) from error
            raise
        finally:
            del vars(self._model)["transcribe"], vars(self._model)["load_asr_model"]


def _read(source: object, model_rate: int, max_seconds: int) -> tuple[Samples, int]:
    """Returns a recording's samples and their rate. A usual rate is left for the makers' code."""
    rate = first_rate(source) or model_rate
    if math.gcd(rate, model_rate) < _MIN_COMMON_DIVISOR:
        rate = model_rate
    blocks = []
    length = 0
    with closing(read_audio(source, rate)) as reading:
        for block in reading:
            blocks.append(block)
            length += len(block)
            if length > max_seconds * rate:
                raise InputError(
                    f"The reference recording is over {max_seconds} s. Give 3 to 10 s of it."
                )
    if length < MIN_SECONDS * rate:
        raise InputError(f"The reference recording is under {MIN_SECONDS} s. Give 3 to 10 s.")
    samples = np.concatenate(blocks)
    if np.ptp(samples) < _SILENT_AMPLITUDE:  # The makers would amplify its hiss.
        raise InputError(_SILENT_MESSAGE)
    return samples, rate
