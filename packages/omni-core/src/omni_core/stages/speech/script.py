"""Turns a stream of Markdown into what a voice is to say: sentences, with a pause before each."""

import re
import unicodedata
from dataclasses import dataclass

from omni_core.stages.speech.markdown import MarkdownReader, Pause
from omni_core.stages.speech.sentences import SentenceSplitter
from omni_core.stages.speech.verbalize import verbalize

_DRAFT_LENGTHS = (28, 56, 90)
"""After how many characters a sentence is drafted. Each draft lasts until the next is written, and
the last is short of where the splitter may cut a long sentence."""
_OPENING_LENGTH = 40
"""Only sentences that start within this many characters are drafted. Later ones are written while
those are being heard."""


@dataclass(frozen=True)
class ScriptLine:
    """A ScriptLine is one utterance: a sentence or its draft, in words that espeak reads well."""

    pause: Pause
    """The pause before it."""
    text: str
    is_draft: bool = False
    """It is only the start of a sentence. The next utterance repeats its text, and goes on."""
    previous_text: str = ""
    """For a draft, its text before the last word came. What that word changed is not settled."""


class ScriptWriter:
    """A ScriptWriter cuts one text into utterances, which do not depend on how the text arrives.

    The opening sentence comes in drafts first, so that a voice can start before it has ended.
    """

    def __init__(self, language: str) -> None:
        self._language = language
        self._markdown = MarkdownReader()
        self._splitter = SentenceSplitter()
        self._pause = Pause.NONE
        self._length_said = 0
        self._draft_lengths = list(_DRAFT_LENGTHS)

    def feed(self, text: str) -> list[ScriptLine]:
        """Takes more text, and returns the utterances that are now complete."""
        return self._utterances(self._markdown.feed(text))

    def finish(self) -> list[ScriptLine]:
        """Returns the remaining utterances, once the text has ended."""
        return self._utterances(self._markdown.finish())

    def _utterances(self, pieces: list[str | Pause]) -> list[ScriptLine]:
        utterances: list[ScriptLine] = []
        for piece in pieces:
            if isinstance(piece, str):
                sentences = self._splitter.feed(_normalized(piece))
                utterances += map(self._utterance, sentences)
                utterances += self._drafts()
                continue
            for sentence in self._splitter.finish():
                # Without a stop, a heading or an item would sound cut off.
                utterances.append(self._utterance(re.sub(r"(?<=\w)$", ".", sentence)))
            if self._pause is not Pause.NONE and piece.value > self._pause.value:
                self._pause = piece
        return utterances

    def _utterance(self, sentence: str) -> ScriptLine:
        utterance = ScriptLine(self._pause, self._verbalize(sentence))
        is_unfinished = sentence[-1].isalnum() or sentence[-1] in ",;:"
        self._pause = Pause.CLAUSE if is_unfinished else Pause.SENTENCE
        self._length_said += len(sentence)
        self._draft_lengths = list(_DRAFT_LENGTHS) if self._length_said < _OPENING_LENGTH else []
        return utterance

    def _drafts(self) -> list[ScriptLine]:
        pending = self._splitter.pending
        drafts = []
        while self._draft_lengths and (end := pending.find(" ", self._draft_lengths[0])) > 0:
            del self._draft_lengths[0]
            text = pending[:end].rstrip()
            previous_text = self._verbalize(text.rpartition(" ")[0])
            drafts.append(ScriptLine(self._pause, self._verbalize(text), True, previous_text))
        return drafts

    def _verbalize(self, text: str) -> str:
        return verbalize(" ".join(text.split()), self._language)


def _normalized(text: str) -> str:
    """Normalizes text, or espeak would drop combining accents and split words at soft hyphens."""
    return unicodedata.normalize("NFC", re.sub(r"\s", " ", text.replace("\u00ad", "")))
