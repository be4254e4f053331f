"""What every stage that reads text aloud has in common, whichever model makes the sound."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from omni_core.api import Audio, Chunk, Progress, Request, Stage, StageSetup, Text
from omni_core.media.samples import Samples
from omni_core.options.speech import SpeedOptions
from omni_core.stages.speech.script import ScriptLine, ScriptWriter
from omni_core.stages.speech.source import check_text, text_of
from omni_core.stages.speech.tempo import speed_up

LONG_TEXT = 1000
"""A text of more characters than this, about a minute of speech, reports its progress."""
_PROGRESS_STEP = 200
_FAST_WRITING = 80
"""In characters a second, which is five times the pace of speech. A voice that started on a draft
of slower text could run out of it in the middle of a word."""
_DEFAULT_CONCURRENCY = 16
"""It is high, since a request spends most of its time waiting for text."""


class BaseNarrator(ABC):
    """A BaseNarrator makes the sound of one sample, an utterance at a time."""

    sample_rate: int
    language: str
    """A code such as "en_US". It decides the words for amounts and dates."""

    @abstractmethod
    def say(self, text: str, speed: float) -> Iterator[Samples]:
        """Yields an utterance's sound, computing each piece as it is asked for.

        The speed is at most 1. Models slur when they hurry, so their sound is sped up afterwards.
        """

    def say_draft(self, draft: ScriptLine, speed: float) -> Iterator[Samples]:
        """Yields the start of a sentence's sound, which `say` goes on from. This is optional."""
        return iter(())


class ReadingStage(Stage):
    """A ReadingStage says each sentence of a text as soon as it has been written."""

    takes = (Text,)
    makes = Audio
    streams_input = True

    def __init__(self, setup: StageSetup) -> None:
        self.concurrency = setup.settings.get("max_num_seqs") or _DEFAULT_CONCURRENCY
        self._cores = setup.cores

    @abstractmethod
    def check_options(self, request: Request) -> None:
        """Raises `InputError` for options that it would not honour. It downloads nothing."""

    @abstractmethod
    def narrators(self, request: Request) -> Sequence[BaseNarrator]:
        """Returns a narrator for each sample. It may download and load their voice."""

    def check(self, request: Request) -> None:
        self.check_options(request)
        check_text(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self.check_options(request)
        speed = SpeedOptions.parse_known(request.options).speed
        text = text_of(request) if request.upstream is None else ""
        narrators = self.narrators(request)
        rate, language = narrators[0].sample_rate, narrators[0].language
        if request.upstream is None:
            utterances = _from_text(text, request.n, language, emit)
        else:
            utterances = _from_upstream(request.upstream, language)
        silent = set(range(request.n))
        mid_sentence: set[int] = set()
        for sample, utterance in utterances:
            for sound in self._in_turns(_sounds(narrators[sample], utterance, speed), emit):
                needs_pause = sample not in silent and sample not in mid_sentence
                pause = round(utterance.pause.value / speed * rate) if needs_pause else 0
                waveform = np.pad(sound, (pause, 0))[None]
                emit(Audio(sample=sample, waveform=waveform, sample_rate=rate))
                silent.discard(sample)
                mid_sentence.add(sample)
            if not utterance.is_draft:
                mid_sentence.discard(sample)
        for sample in sorted(silent):  # Its reader still gets a sound, of no length.
            emit(Audio(sample=sample, waveform=np.zeros((1, 0), np.float32), sample_rate=rate))

    def _in_turns(
        self, sounds: Iterator[Samples], emit: Callable[[Chunk], None]
    ) -> Iterator[Samples]:
        """Computes each piece of sound in a turn of its own, and yields it outside that turn."""
        while True:
            emit(Chunk())
            with self._cores.turn():
                sound = next(sounds, None)
            if sound is None:
                return
            if len(sound):
                yield sound


def _sounds(narrator: BaseNarrator, utterance: ScriptLine, speed: float) -> Iterator[Samples]:
    if speed > 1 and utterance.is_draft:  # A sentence is sped up in one go, to leave no seam.
        return iter(())
    if speed > 1:
        return speed_up(narrator.say(utterance.text, 1), speed, narrator.sample_rate)
    if utterance.is_draft:
        return narrator.say_draft(utterance, speed)
    return narrator.say(utterance.text, speed)


def _from_text(
    text: str, samples: int, language: str, emit: Callable[[Chunk], None]
) -> Iterator[tuple[int, ScriptLine]]:
    """Yields each utterance for each sample, and reports how much of a long text has been said."""
    writer = ScriptWriter(language)
    for start in range(0, len(text), _PROGRESS_STEP):
        end = min(start + _PROGRESS_STEP, len(text))
        utterances = writer.feed(text[start:end])
        if end == len(text):
            utterances += writer.finish()
        for utterance in utterances:
            yield from ((sample, utterance) for sample in range(samples))
        if len(text) > LONG_TEXT:
            emit(Progress(step=end, total=len(text), unit="character"))


def _from_upstream(upstream: Iterable[Chunk], language: str) -> Iterator[tuple[int, ScriptLine]]:
    """Yields each sample's utterances, in the order in which they end."""
    texts: dict[tuple[int, int], _IncomingText] = {}
    for chunk in upstream:
        if isinstance(chunk, Text):
            key = chunk.stage, chunk.sample
            if key not in texts:
                texts[key] = _IncomingText(language)
            utterances = texts[key].feed(chunk.text)
            if chunk.finish_reason:
                utterances += texts[key].finish()
            yield from ((chunk.sample, utterance) for utterance in utterances)
    for (_, sample), text in texts.items():
        yield from ((sample, utterance) for utterance in text.finish())


class _IncomingText:
    """Holds the drafts of a slow text back until their sentence ends. The sound is the same."""

    def __init__(self, language: str) -> None:
        self._writer = ScriptWriter(language)
        self._started = time.monotonic()
        self._length = 0
        self._held: list[ScriptLine] = []
        self._is_mid_sentence = False

    def feed(self, text: str) -> list[ScriptLine]:
        self._length += len(text)
        self._held += self._writer.feed(text)
        is_fast = self._length >= _FAST_WRITING * (time.monotonic() - self._started)
        has_sentence = not all(utterance.is_draft for utterance in self._held)
        return self._release() if is_fast or has_sentence or self._is_mid_sentence else []

    def finish(self) -> list[ScriptLine]:
        self._held += self._writer.finish()
        return self._release()

    def _release(self) -> list[ScriptLine]:
        utterances, self._held = self._held, []
        if utterances:
            self._is_mid_sentence = utterances[-1].is_draft
        return utterances
