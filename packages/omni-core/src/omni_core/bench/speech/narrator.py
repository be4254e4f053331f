"""Speaks sentences with Piper, and finds each word's position from Piper's phoneme durations."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000

_VOICES_REPOSITORY = "rhasspy/piper-voices"
_PAUSE_PHONEMES = frozenset(" ,.?!:;")


class TimedWord(NamedTuple):
    """A TimedWord is a word with its punctuation, and the seconds at which it starts and ends."""

    text: str
    start: float
    end: float


def voice_files(voice: str) -> list[str]:
    """Downloads a Piper voice, and returns the paths of its graph and of its configuration."""
    from huggingface_hub import hf_hub_download

    locale, speaker, quality = voice.split("-")
    path = f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{voice}.onnx"
    return [hf_hub_download(_VOICES_REPOSITORY, name) for name in (path, f"{path}.json")]


class Narrator:
    """A Narrator is one Piper voice. A new one speaks the same sentences in the same way."""

    def __init__(self, voice: str) -> None:
        import onnxruntime
        from piper import PiperVoice

        onnxruntime.set_seed(0)  # The graph draws noise, from generators that are seeded at load.
        self._voice = PiperVoice.load(*voice_files(voice), include_alignments=True)

    def speak(self, sentence: str) -> tuple[NDArray[np.float32], list[TimedWord]]:
        """Returns one sentence's samples at `SAMPLE_RATE`, and where its words are in them."""
        import soxr

        (speech,) = self._voice.synthesize(sentence, include_alignments=True)
        # The first and last alignments are those of the marks that Piper puts around a sentence.
        lengths = [alignment.num_samples for alignment in speech.phoneme_alignments]
        boundaries = (np.cumsum(lengths) / speech.sample_rate).tolist()
        words = sentence.split()
        spoken_alone = [self._voice.phonemize(word)[0] for word in words]
        spans = _phoneme_spans(spoken_alone, speech.phonemes)
        timed_words = [
            TimedWord(word, boundaries[span[0]], boundaries[span[-1] + 1])
            for word, span in zip(words, spans, strict=True)
        ]
        return soxr.resample(speech.audio_float_array, speech.sample_rate, SAMPLE_RATE), timed_words


def _phoneme_spans(words: Sequence[Sequence[str]], sentence: Sequence[str]) -> list[list[int]]:
    """Returns the positions of each word's phonemes in a sentence, without the pauses.

    Spaces do not tell, since eSpeak joins words such as "of the". So the sentence is matched with
    the phonemes of its words spoken alone, which differ only in stress and in weak vowels.
    """
    alone = [phoneme for word in words for phoneme in (*word, " ")]
    owners = [index for index, word in enumerate(words) for _ in (*word, " ")]
    spans: list[list[int]] = [[] for _ in words]
    matcher = SequenceMatcher(a=alone, b=sentence, autojunk=False)
    for _, alone_start, alone_stop, start, stop in matcher.get_opcodes():
        for position in range(start, stop):
            if sentence[position] not in _PAUSE_PHONEMES:
                share = (position + 0.5 - start) / (stop - start)
                counterpart = alone_start + int(share * (alone_stop - alone_start))
                spans[owners[counterpart]].append(position)
    return spans
