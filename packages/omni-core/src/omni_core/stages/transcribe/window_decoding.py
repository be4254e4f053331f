"""Decides how one window is decoded, and whether its text is good enough to keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from omni_core.api import OmniError, Segment
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.stages.transcribe import alignment, languages
from omni_core.stages.transcribe.model import WhisperModel
from omni_core.stages.transcribe.search import Hypothesis, Search
from omni_core.stages.transcribe.segments import compression_ratio, sentences, timed_words
from omni_core.stages.transcribe.vocabulary import Conditions, Vocabulary
from omni_core.stages.transcribe.windows import Window

# These four are Whisper's own.
_TEMPERATURE_STEP = 0.2
_REPETITIVE_RATIO = 2.4
_NO_SPEECH_PROBABILITY = 0.6
_LOW_LOG_PROBABILITY = -1.0

_FEW_TOKENS = 8
_SHORTEST_HALVED = 125  # In frames, which is 4 s.


@dataclass
class RecordingState:
    """A RecordingState holds what the windows of one request have in common."""

    conditions: Conditions
    beam_size: int
    temperature: float
    seed: int
    has_voice_detector: bool
    language_so_far: int | None = None
    """The token of the language of the last window that was started."""


class WindowTranscript(NamedTuple):
    """A WindowTranscript is what was said in a window."""

    segments: Sequence[Segment] = ()
    is_cut: bool = False
    """Whether Whisper ran out of tokens, so that words may be missing."""


class Split(NamedTuple):
    """A Split says that a window must be transcribed again, in two parts."""

    frame: int
    language: int | None
    """The token of the whole window's language."""


Outcome = WindowTranscript | Split


class WindowDecoding:
    """A WindowDecoding follows a window from its encoded audio to its outcome.

    The engine runs the steps of its `search`, and calls `conclude` whenever that is over.
    """

    search: Search
    temperature: float

    def __init__(
        self,
        model: WhisperModel,
        vocabulary: Vocabulary,
        recording: RecordingState,
        window: Window,
        slot: int,
        blocks: Sequence[int],
    ) -> None:
        """The window's audio is in `slot` of the model's cache, and `blocks` are for its text."""
        self._model = model
        self._vocabulary = vocabulary
        self._recording = recording
        self._window = window
        self._slot = slot
        self._blocks = blocks
        self.audio_blocks = model.blocks_of(slot)
        self.language = recording.conditions.language
        self.generator = torch.Generator().manual_seed(recording.seed + int(window.places[0]))
        self._no_speech = 0.0
        self._attempts: list[tuple[Hypothesis, float]] = []
        """Each text that repeated itself, with its temperature."""

    def begin(self, spare_blocks: Sequence[int], language_so_far: int | None) -> Split | None:
        """Runs the first step, which tells whether there is speech, and in which language."""
        model, vocabulary = self._model, self._vocabulary
        candidates = list(vocabulary.languages.values())
        detects = self.language is None and bool(candidates)
        passages = languages.passages_of(self._window) if detects else []
        block_tokens = model.layout.block_tokens
        audio = [
            self.audio_blocks,
            *languages.passage_blocks(self._window, passages, self.audio_blocks, block_tokens),
        ]
        start = [vocabulary.start_token]
        pieces = [SequenceChunk(start, 0, [block], True) for block in spare_blocks[: len(audio)]]
        logits = model.decode(pieces, audio, replay=False).float().cpu()
        self._no_speech = float(logits[0].softmax(0)[vocabulary.no_speech_token])
        if math.isnan(self._no_speech):
            raise nan_error(model)
        if detects:
            scores = logits[:, candidates].log_softmax(1)
            so_far = None if language_so_far is None else candidates.index(language_so_far)
            index = languages.likeliest(scores[0], so_far)
            self.language = candidates[index]
            if passages and (frame := languages.first_change(passages, scores[1:], index)):
                return Split(frame, self.language)
        self._start_search(self._recording.temperature)
        return None

    def conclude(self) -> Outcome | None:
        """Judges the finished search. It returns None if it has started another."""
        best, temperature = self.search.best(), self.temperature
        if self._is_invented(best):
            return WindowTranscript()
        repeats = compression_ratio(self._vocabulary.text(best.tokens)) > _REPETITIVE_RATIO
        is_garbled = self._attempts and best.mean_log_probability < _LOW_LOG_PROBABILITY
        if repeats or is_garbled:
            self._attempts.append((best, temperature))
            if (higher := round(temperature + _TEMPERATURE_STEP, 6)) <= 1:
                self._start_search(higher)
                return None
            # The speaker may really be repeating something.
            best, temperature = max(self._attempts, key=_merit)
        length = len(self._window)
        if not best.has_ended and length >= _SHORTEST_HALVED:
            return Split(self._window.best_cut(length // 3, 2 * length // 3), self.language)
        return self._transcript(best, temperature)

    def _start_search(self, temperature: float) -> None:
        self.temperature = temperature
        self.search = Search(
            self._vocabulary.prefix(self._recording.conditions, self.language),
            1 if temperature else self._recording.beam_size,
            self._vocabulary.end_tokens,
            self._model.text_positions,
            self._blocks,
            self._model.layout.block_tokens,
        )

    def _is_invented(self, hypothesis: Hypothesis) -> bool:
        """Returns whether it is the text of a sound that has no speech in it."""
        if not any(map(str.isalnum, self._vocabulary.text(hypothesis.tokens))):
            return True
        if self._no_speech <= _NO_SPEECH_PROBABILITY:
            return False
        confidence = hypothesis.mean_log_probability
        # Whisper's usual test lets through the few words, such as "you", that it hears in hiss.
        is_brief = len(hypothesis.tokens) <= _FEW_TOKENS
        return confidence < (math.log(self._no_speech) if is_brief else _LOW_LOG_PROBABILITY)

    def _transcript(self, best: Hypothesis, temperature: float) -> Outcome:
        window = self._window
        keys = self._model.alignment_keys(self._slot, alignment.positions_of(len(window)))
        affinities = alignment.token_affinities(torch.stack(best.queries), keys)
        words = self._vocabulary.words(best.tokens)
        places = alignment.place_words(words, alignment.token_boundaries(affinities), window)
        knows_speech = self._recording.has_voice_detector
        if knows_speech and (frame := alignment.edge_of_skipped_speech(words, places, window)):
            return Split(frame, self.language)

        timed = timed_words(words, places, best.log_probabilities, window)
        ratio = compression_ratio("".join(word.text for word in words))
        segments = []
        for sentence in sentences(timed):
            tokens = slice(words[sentence][0].start, words[sentence][-1].stop)
            log_probabilities = best.log_probabilities[tokens]
            segment = Segment(
                start=timed[sentence][0].start,
                end=timed[sentence][-1].end,
                text="".join(word.text for word in timed[sentence]),
                language=self._vocabulary.language_name(self.language),
                words=tuple(timed[sentence]),
                tokens=best.tokens[tokens],
                temperature=temperature,
                avg_logprob=sum(log_probabilities) / len(log_probabilities),
                compression_ratio=ratio,
                no_speech_prob=self._no_speech,
            )
            segments.append(segment)
        return WindowTranscript(segments, is_cut=not best.has_ended)


def nan_error(model: WhisperModel) -> OmniError:
    """Returns the error for logits that are not numbers."""
    return OmniError(f"Whisper made NaN in {model.dtype}. Choose the dtype float32.")


def _merit(attempt: tuple[Hypothesis, float]) -> tuple[bool, float]:
    hypothesis, _ = attempt
    is_sound = hypothesis.has_ended and hypothesis.mean_log_probability >= _LOW_LOG_PROBABILITY
    return is_sound, hypothesis.mean_log_probability
