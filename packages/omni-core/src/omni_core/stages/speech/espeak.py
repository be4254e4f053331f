"""Guards espeak-ng, which is inside piper-tts. Both are GPL, and are imported on first use."""

import re
import threading
from functools import cache
from typing import Any

ESPEAK_LOCK = threading.Lock()
"""espeak has one state for the whole process, including its current language."""


def as_literal_text(text: str) -> str:
    """Returns text in which nothing is taken for a command."""
    # Piper reads "[[" as markup. espeak stops at a NUL, and takes \x01 for a command.
    text = re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", text)
    return re.sub(r"\[(?=\[)|\](?=\])", r"\g<0> ", text)


def phonemize(text: str, espeak_voice: str) -> str:
    """Returns a text's IPA phonemes, with its stress marks and punctuation."""
    with ESPEAK_LOCK:
        sentences = _phonemizer().phonemize(espeak_voice, as_literal_text(text))
    return " ".join("".join(phonemes).strip() for phonemes in sentences)


def split_between_words(phonemes: list[str], limit: int) -> list[list[str]]:
    """Cuts phonemes into phrases of at most `limit`, and leaves out those with nothing to say."""
    phrases = []
    while len(phonemes) > limit:
        end = next((i for i in range(limit, 0, -1) if phonemes[i] == " "), limit)
        phrases.append(phonemes[:end])
        phonemes = phonemes[end:]
    return [phrase for phrase in [*phrases, phonemes] if any(map(str.isalpha, phrase))]


@cache
def _phonemizer() -> Any:
    from piper.phonemize_espeak import EspeakPhonemizer

    return EspeakPhonemizer()
