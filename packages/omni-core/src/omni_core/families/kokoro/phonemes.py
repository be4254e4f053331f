"""Spells text in Kokoro's phonemes, which are those of its makers' phonemizer, misaki.

misaki writes each diphthong and affricate as one symbol. It falls back on espeak for English words
that its dictionary lacks, and uses only espeak for the other languages here.
"""

# ruff: noqa: RUF001  IPA's letters look like Latin ones.

import re
from dataclasses import dataclass

from omni_core.stages.speech.espeak import phonemize

_DIPHTHONGS = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "ɔɪ": "Y", "dʒ": "ʤ", "tʃ": "ʧ"}
_ENGLISH = {
    **_DIPHTHONGS,
    "ʔn\u0329": "tᵊn",
    "ʔˌn\u0329": "tᵊn",
    "ʔ": "t",
    "ɾ": "T",
    "ɚɹ": "əɹ",
    "ɚ": "əɹ",
    "r": "ɹ",
    "x": "k",
    "ç": "k",
    "ɬ": "l",
    "ʲ": "",
    "\u0303": "",
}
_AMERICAN = {**_ENGLISH, "oʊ": "O", "o": "ɔ", "ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ɪə": "iə", "ː": ""}
_BRITISH = {**_ENGLISH, "əʊ": "Q", "eə": "ɛː", "iə": "ɪə"}
_OTHERS = {**_DIPHTHONGS, "oʊ": "O", "əʊ": "Q", "dz": "ʣ", "ts": "ʦ", "-": ""}


@dataclass(frozen=True)
class VoiceLanguage:
    """A VoiceLanguage is what the first letter of a voice's name stands for."""

    code: str
    name: str
    espeak_voice: str
    spellings: dict[str, str]
    """Kokoro's symbols for those of espeak's that it does not share."""

    def phonemes(self, text: str) -> str:
        """Returns a text's phonemes in Kokoro's spelling."""
        longest_first = "|".join(sorted(self.spellings, key=len, reverse=True))
        ipa = phonemize(text, self.espeak_voice)
        return re.sub(longest_first, lambda match: self.spellings[match[0]], ipa)


LANGUAGES = {
    "a": VoiceLanguage("en_US", "English", "en-us", _AMERICAN),
    "b": VoiceLanguage("en_GB", "English", "en", _BRITISH),
    "e": VoiceLanguage("es_ES", "Spanish", "es", _OTHERS),
    "f": VoiceLanguage("fr_FR", "French", "fr", {"-": ""}),
    "h": VoiceLanguage("hi_IN", "Hindi", "hi", _OTHERS),
    "i": VoiceLanguage("it_IT", "Italian", "it", _OTHERS | {"ss": "S"}),
    "p": VoiceLanguage("pt_BR", "Portuguese", "pt-br", _OTHERS),
}
