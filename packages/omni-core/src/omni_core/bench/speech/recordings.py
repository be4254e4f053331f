"""Makes recordings whose words, and their positions, are known without any recogniser.

The text, prose.txt, was written by a language model for this benchmark. It repeats nothing, and
Whisper cannot have learned it.
"""

import hashlib
import json
import re
import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omni_core.bench.speech.cache import cached_folder
from omni_core.bench.speech.narrator import SAMPLE_RATE, Narrator, TimedWord

_VERSION = 1
"""It names the cached recordings. Raise it with any change to the prose or to how it sounds."""
_PROSE = Path(__file__).with_name("prose.txt")
# The voices take a paragraph each, in this order. The one of high quality is slow, so it is rare.
_FEMALE, _MALE, _BRITISH = "en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"
_VOICES = (_FEMALE, _MALE, _BRITISH, _MALE, _FEMALE, _MALE, _FEMALE, _MALE)
_SENTENCE_PAUSE_SECONDS = (0.2, 0.7)
_PARAGRAPH_PAUSE_SECONDS = (0.8, 2.0)
_PEAK = 0.5  # This leaves room for noise.
_FULL_SCALE = 32767
_LOWEST_NOISE_HERTZ = 100
_SOUND, _WORDS = "speech.wav", "words.json"


@dataclass(frozen=True)
class Recording:
    """A Recording is a 16 kHz WAV file, and what is said in it."""

    path: Path
    words: tuple[TimedWord, ...]

    @property
    def text(self) -> str:
        """Is all that is said."""
        return " ".join(word.text for word in self.words)


def recording(seconds: int, snr_db: int | None = None) -> Recording:
    """Returns the prose's first sentences, as many as fit, in a recording of exactly this length.

    With `snr_db`, pink noise runs through it, that many decibels below the power of the words.
    """
    name = f"speech-{_VERSION}-{seconds}s"
    folder = cached_folder(name, partial(_narrate, seconds))
    words = tuple(TimedWord(*word) for word in json.loads((folder / _WORDS).read_bytes()))
    if snr_db is not None:
        clean = Recording(folder / _SOUND, words)
        folder = cached_folder(f"{name}-{snr_db}dB", partial(_add_noise, clean, snr_db))
    return Recording(folder / _SOUND, words)


def spoken_sentences(sentences: Sequence[str]) -> list[Path]:
    """Returns a WAV file of each sentence, which ends as soon as the sentence does."""
    digest = hashlib.sha256("\n".join(sentences).encode()).hexdigest()[:8]
    names = [f"{index}.wav" for index in range(len(sentences))]

    def speak(folder: Path) -> None:
        narrator = cache(Narrator)
        for name, sentence, voice in zip(names, sentences, cycle((_FEMALE, _MALE))):
            speech, _ = narrator(voice).speak(sentence)
            _write_wav(speech * _PEAK, folder / name)

    folder = cached_folder(f"sentences-{_VERSION}-{digest}", speak)
    return [folder / name for name in names]


def _narrate(seconds: int, folder: Path) -> None:
    samples = np.zeros(seconds * SAMPLE_RATE, np.float32)
    words = []
    position = 0
    narrator = cache(Narrator)
    for voice, pause_seconds, sentence in _script():
        speech, spoken_words = narrator(voice).speak(sentence)
        position += round(pause_seconds * SAMPLE_RATE)
        if position + len(speech) > len(samples):
            break
        samples[position : position + len(speech)] = speech * _PEAK
        offset = position / SAMPLE_RATE
        words += [(text, offset + start, offset + end) for text, start, end in spoken_words]
        position += len(speech)
    _write_wav(samples, folder / _SOUND)
    (folder / _WORDS).write_text(json.dumps(words))


def _script() -> Iterator[tuple[str, float, str]]:
    """Yields each sentence's voice, the seconds of silence before it, and its text."""
    random = np.random.default_rng(0)
    paragraphs = _PROSE.read_text(encoding="utf-8").split("\n\n")
    for paragraph, voice in zip(paragraphs, cycle(_VOICES)):
        sentences = re.split(r"(?<=[.?]) ", " ".join(paragraph.split()))
        for index, sentence in enumerate(sentences):
            pause_range = _SENTENCE_PAUSE_SECONDS if index else _PARAGRAPH_PAUSE_SECONDS
            yield voice, random.uniform(*pause_range), sentence


def _add_noise(clean: Recording, snr_db: int, folder: Path) -> None:
    with wave.open(str(clean.path)) as reader:
        samples = np.frombuffer(reader.readframes(reader.getnframes()), "<i2") / _FULL_SCALE
    spoken = [
        samples[round(word.start * SAMPLE_RATE) : round(word.end * SAMPLE_RATE)]
        for word in clean.words
    ]
    noise_level = np.concatenate(spoken).std() / 10 ** (snr_db / 20)
    _write_wav(samples + noise_level * _pink_noise(len(samples)), folder / _SOUND)


def _pink_noise(length: int) -> NDArray[np.float64]:
    """Returns noise of unit power. It has no rumble, which would count but would mask nothing."""
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(length))
    hertz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    hertz[hertz < _LOWEST_NOISE_HERTZ] = np.inf
    noise = np.fft.irfft(spectrum / np.sqrt(hertz), length)
    noise /= noise.std()
    return noise


def _write_wav(samples: NDArray[np.floating], path: Path) -> None:
    with wave.open(str(path), "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(SAMPLE_RATE)
        writer.writeframes((samples.clip(-1, 1) * _FULL_SCALE).round().astype("<i2").tobytes())
