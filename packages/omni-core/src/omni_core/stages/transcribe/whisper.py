"""Loads a stock Whisper model, and decodes one window of sound as its `generate` would."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.api import InputError, Linear, OmniError, Problem, Segment
from omni_core.checkpoints.whisper import load_whisper
from omni_core.config.settings import Settings
from omni_core.integrations.routing import route
from omni_core.kernels.selection import Selector
from omni_core.media.audio import Samples
from omni_core.plugin.errors import unknown
from omni_core.stages.transcribe.timestamps import is_silent, sounding_stretches, spans_of

_NO_SPEECH = 0.6
_UNSURE = -1.0
_FEW_TOKENS = 8


@dataclass(frozen=True)
class Start:
    """The tokens that decoding starts from."""

    prompt: tuple[int, ...]
    language: int | None
    """None is detected."""
    task: int | None
    """None for a model that knows only English, and takes neither."""
    timestamps: bool = False
    temperature: float = 0
    generator: torch.Generator | None = None


@dataclass(frozen=True)
class Heard:
    text: str = ""
    tokens: tuple[int, ...] = ()
    language: int | None = None
    is_cut: bool = False
    segments: tuple[Segment, ...] = ()
    """In seconds from the start of the window."""


class Whisper:
    def __init__(self, name: str, settings: Settings, selector: Selector) -> None:
        model, processor = load_whisper(name, settings)
        self.model: Any = model.to(selector.platform.device())
        self._selector = selector
        route(self.model, settings)
        self._features, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._config = model.generation_config
        self.rate: int = self._features.sampling_rate
        self.window: int = self._features.n_samples
        self._languages: dict[str, int] = {
            token.strip("<|>"): index
            for token, index in (getattr(self._config, "lang_to_id", None) or {}).items()
        }
        self._tasks: dict[str, int | None] = (
            self._config.task_to_id if self._languages else {"transcribe": None}
        )
        self._end_tokens = set(np.ravel(self._config.eos_token_id).tolist())
        self.default_language, self._default_task = self._configured_defaults()

    def _configured_defaults(self) -> tuple[str | None, str]:
        """The language and task that a fine-tuned model's generation config names."""
        language = getattr(self._config, "language", None)
        task = getattr(self._config, "task", None)
        if language is None and task is None:  # Older checkpoints name them by their tokens.
            forced = dict(getattr(self._config, "forced_decoder_ids", None) or ())
            language = {token: code for code, token in self._languages.items()}.get(
                forced.get(1, -1)
            )
            task = {token: name for name, token in self._tasks.items()}.get(forced.get(2, -1))
        if isinstance(language, list):  # transformers takes one for each sound in a batch.
            language = language[0]
        return language, task or "transcribe"

    def start(self, language: object, task: object, prompt: str | None) -> Start:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language = self.default_language if language is None else language
        code = str(language).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(code, code.replace("_", "-").partition("-")[0])
        detects = language is None or code == "auto"
        if not detects and code not in (self._languages or ["en"]):
            raise unknown("language", language, self._languages or ["en"])
        task_name = self._default_task if task is None else str(task)
        if task_name not in self._tasks:
            raise unknown("task", task_name, self._tasks)
        return Start(
            self._prompt(prompt),
            None if detects else self._languages.get(code),
            self._tasks[task_name],
        )

    def _prompt(self, prompt: str | None) -> tuple[int, ...]:
        if not prompt or not prompt.strip():
            return ()
        most = self.model.config.max_target_positions // 2 - 1
        text = " " + prompt.strip()[: most * 64].encode(errors="replace").decode()
        parts = re.split(r"(?<=<\|)", text)  # So that "<|de|>" is not a control token.
        ids = [t for part in parts for t in self._tokenizer.encode(part, add_special_tokens=False)]
        if len(ids) > most:
            raise InputError(f"Whisper's prompt can have at most {most} tokens. Shorten it.")
        return (self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids)

    @torch.inference_mode()
    def hear(self, sound: Samples, start: Start, pause: Callable[[], None]) -> Heard:
        """Calls `pause` between steps."""
        if is_silent(sound):
            return Heard()
        if start.timestamps:
            return self._hear_timed(sound, start, pause)
        tokens, language, is_cut = self._decode(self._spectrogram(sound), start, pause)
        if is_cut:  # Only timestamps can say where to go on from.
            again = self._hear_timed(
                sound, replace(start, language=language, timestamps=True), pause
            )
            if again.tokens and (not again.is_cut or len(again.tokens) > len(tokens)):
                return replace(again, segments=())
        return Heard(self._text(tokens), tuple(tokens), language, is_cut)

    def _hear_timed(self, sound: Samples, start: Start, pause: Callable[[], None]) -> Heard:
        """Hears each stretch between silences alone, since Whisper's times skip over silence."""
        segments: list[Segment] = []
        tokens: list[int] = []
        is_cut = False
        for first, last in sounding_stretches(sound, self.rate):
            heard = self._hear_segments(sound[first:last], first / self.rate, start, pause)
            start = replace(start, language=heard.language)
            segments += heard.segments
            tokens += heard.tokens
            is_cut |= heard.is_cut
        text = "".join(segment.text for segment in segments)
        return Heard(text, tuple(tokens), start.language, is_cut, tuple(segments))

    def _hear_segments(
        self, sound: Samples, offset: float, start: Start, pause: Callable[[], None]
    ) -> Heard:
        """Whisper may stop after any segment, and must then be started again from its end."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        features = self._spectrogram(sound)
        zero = self._config.no_timestamps_token_id + 1
        tick = 2 * self._features.hop_length  # The samples from one timestamp to the next.
        codes = {token: code for code, token in self._languages.items()}
        segments: list[Segment] = []
        said: list[int] = []
        seek, was_cut = 0, False
        while len(rest := sound[seek * tick :]) > tick and not is_silent(rest):
            shifted = torch.nn.functional.pad(features[..., 2 * seek :], (0, 2 * seek))
            tokens, language, is_cut = self._decode(shifted, start, pause)
            if not tokens:
                break
            start, code = replace(start, language=language), codes.get(language or -1, "en")
            spans, resume = spans_of(tokens, zero, is_cut)
            for first, words, last in spans:
                begin, end = (
                    offset + min((seek + ticks) * tick, len(sound)) / self.rate
                    for ticks in (first, last)
                )
                text, name = self._text(words), LANGUAGES.get(code, code)
                segments.append(Segment(start=begin, end=end, text=text, language=name))
                said += words
            if resume is None:
                was_cut = is_cut
                break
            seek += resume
        text = "".join(segment.text for segment in segments)
        return Heard(text, tuple(said), start.language, was_cut, tuple(segments))

    def _spectrogram(self, sound: Samples) -> Tensor:
        features = self._features(sound, sampling_rate=self.rate, return_tensors="pt")
        spectrogram: Tensor = features.input_features.to(self.model.device, self.model.dtype)
        return spectrogram

    def _decode(
        self, features: Tensor, start: Start, pause: Callable[[], None]
    ) -> tuple[list[int], int | None, bool]:
        """The tokens, their language, and whether they used up the room.

        `generate` runs the encoder and its projections twice to detect the language.
        """
        from transformers import DynamicCache, EncoderDecoderCache, WhisperTimeStampLogitsProcessor

        model, config = self.model, self._config
        encoded = model.model.encoder(features)[0]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

        def step(tokens: list[int]) -> Tensor:
            pause()
            ids = torch.tensor([tokens], device=model.device)
            states = model.model.decoder(ids, None, encoded, cache, use_cache=True)[0]
            return self._logits(states[0, -1:])[0].float()

        logits = step([config.decoder_start_token_id])
        no_speech = float(logits.softmax(0)[config.no_timestamps_token_id - 1])
        if np.isnan(no_speech):
            raise OmniError(f"Whisper made NaN in {model.dtype}. Choose the dtype float32.")
        language, known = start.language, list(self._languages.values())
        if language is None and known:
            language = known[int(logits[known].argmax())]
        untimed = None if start.timestamps else config.no_timestamps_token_id
        fed = [t for t in (language, start.task, untimed) if t is not None]
        room = model.config.max_target_positions - len(start.prompt) - 1 - len(fed)
        if start.prompt:
            cache = EncoderDecoderCache(DynamicCache(), cache.cross_attention_cache)
            fed = [*start.prompt, config.decoder_start_token_id, *fed]
        banned = torch.zeros_like(logits)
        banned[config.suppress_tokens or []] = -torch.inf
        timing = WhisperTimeStampLogitsProcessor(config, begin_index=0)
        timing.eos_token_id = min(self._end_tokens)  # It cannot take a list.
        tokens: list[int] = []
        score = 0.0
        while len(tokens) < room:
            logits = step(fed) + banned
            if not tokens:
                logits[config.begin_suppress_tokens or []] = -torch.inf
            if start.timestamps:
                so_far: Any = torch.tensor([tokens], dtype=torch.long)
                logits = timing(so_far, logits[None])[0]
            token, chance = _choose(logits.log_softmax(0), start)
            score += chance
            if token in self._end_tokens:
                break
            fed = [token]
            tokens.append(token)
        times = sum(start.timestamps and own > config.no_timestamps_token_id for own in tokens)
        if _is_imagined(no_speech, score / (len(tokens) + 1), len(tokens) - times):
            return [], None, False
        return tokens, language, len(tokens) == room

    def _text(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _logits(self, state: Tensor) -> Tensor:
        """Half of a small model's step goes on reading this one matrix."""
        weight = self.model.proj_out.weight
        shape = (*state.shape, len(weight))
        problem = Problem("linear", state.device.type, state.dtype, frozenset(), shape)
        call = Linear(input=state, weight=weight)
        return self._selector.run(problem, None, lambda _: call)[0]


def _choose(scores: Tensor, start: Start) -> tuple[int, float]:
    """Samples by adding Gumbel noise, since dividing by a tiny temperature would overflow."""
    ranks = scores
    if start.temperature:
        noise = torch.empty(len(scores)).exponential_(generator=start.generator).clamp_min(1e-30)
        ranks = scores - start.temperature * noise.log().to(scores.device)
    token = int(ranks.argmax())
    return token, float(scores[token])


def _is_imagined(no_speech: float, mean_score: float, length: int) -> bool:
    """Whisper's usual test lets through the few words, such as "you", that it hears in a hiss."""
    is_doubted = length <= _FEW_TOKENS and no_speech > math.exp(mean_score)
    return no_speech > _NO_SPEECH and (mean_score < _UNSURE or is_doubted)
