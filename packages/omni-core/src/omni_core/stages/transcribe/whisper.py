"""Loads a stock Whisper model, and decodes one window of sound as its `generate` would."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.api import InputError, OmniError, Segment
from omni_core.checkpoints.whisper import load_whisper
from omni_core.config.settings import Settings
from omni_core.integrations.routing import route
from omni_core.kernels.selection import Selector
from omni_core.media.samples import Samples
from omni_core.plugin.errors import unknown
from omni_core.stages.transcribe.timestamps import is_silent, sounding_stretches, spans_of
from omni_core.weights.quantized.conversion import quantize_model
from omni_core.weights.quantized.layers import repack_layers

# These two are the thresholds of Whisper's own test for a window without speech.
_NO_SPEECH_PROBABILITY = 0.6
_LOW_LOG_PROBABILITY = -1.0
_FEW_TOKENS = 8
_MAX_CHARACTERS_PER_TOKEN = 64
_FRAMES_PER_TIMESTAMP = 2


@dataclass(frozen=True)
class DecodingOptions:
    """These settings say how a window is decoded, and which tokens the decoding starts from."""

    prompt: tuple[int, ...]
    language: int | None
    """The language's token, or None to detect the language."""
    task: int | None
    """The task's token. A model that knows only English takes neither a task nor a language."""
    timestamps: bool = False
    temperature: float = 0
    generator: torch.Generator | None = None


@dataclass(frozen=True)
class WindowTranscript:
    """A WindowTranscript is what Whisper made of one window of sound, or of a part of one."""

    text: str = ""
    tokens: tuple[int, ...] = ()
    language: int | None = None
    """The token of the language that was given or detected."""
    is_cut: bool = False
    """Whether Whisper ran out of tokens, so that words may be missing."""
    segments: tuple[Segment, ...] = ()
    """The timed segments, if asked for, in seconds from the start of the window."""


class Whisper:
    """Holds a loaded Whisper model, and transcribes one window of sound at a time."""

    def __init__(self, name: str, settings: Settings, selector: Selector) -> None:
        model, processor = load_whisper(name, settings)
        if settings.quantization:
            dtype = getattr(torch, settings.dtype)
            quantize_model(model, settings.quantization, selector.platform, dtype)
        self.model: Any = model.to(selector.platform.device())
        repack_layers(model, selector.platform)
        route(self.model, settings)
        self._feature_extractor = processor.feature_extractor
        self._tokenizer = processor.tokenizer
        self._config = model.generation_config
        self.rate: int = self._feature_extractor.sampling_rate
        self.window: int = self._feature_extractor.n_samples
        """The most samples that the model takes at once."""
        self._languages: dict[str, int] = {
            token.strip("<|>"): index
            for token, index in (getattr(self._config, "lang_to_id", None) or {}).items()
        }
        self._language_codes = {token: code for code, token in self._languages.items()}
        self._tasks: dict[str, int | None] = (
            self._config.task_to_id if self._languages else {"transcribe": None}
        )
        self._end_tokens = set(np.ravel(self._config.eos_token_id).tolist())
        self.default_language, self._default_task = self._configured_defaults()

    def _configured_defaults(self) -> tuple[str | None, str]:
        """Returns the language and task that a fine-tuned model's generation config names."""
        language = getattr(self._config, "language", None)
        task = getattr(self._config, "task", None)
        if language is None and task is None:  # Older checkpoints name them by their tokens.
            forced = dict(getattr(self._config, "forced_decoder_ids", None) or ())
            task_names = {token: name for name, token in self._tasks.items()}
            language = self._language_codes.get(forced.get(1, -1))
            task = task_names.get(forced.get(2, -1))
        if isinstance(language, list):  # transformers takes one for each sound in a batch.
            language = language[0]
        return language, task or "transcribe"

    def decoding_options(
        self, language: object, task: object, prompt: str | None
    ) -> DecodingOptions:
        """Returns the settings for a request's options, or refuses those that the model lacks."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language = self.default_language if language is None else language
        code = str(language).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(code, code.replace("_", "-").partition("-")[0])
        detects = language is None or code == "auto"
        known_codes = list(self._languages) or ["en"]
        if not detects and code not in known_codes:
            raise unknown("language", language, known_codes)
        task_name = self._default_task if task is None else str(task)
        if task_name not in self._tasks:
            raise unknown("task", task_name, self._tasks)
        return DecodingOptions(
            self._encode_prompt(prompt),
            None if detects else self._languages.get(code),
            self._tasks[task_name],
        )

    def _encode_prompt(self, prompt: str | None) -> tuple[int, ...]:
        if not prompt or not prompt.strip():
            return ()
        limit = self.model.config.max_target_positions // 2 - 1
        # Whatever is cut here is too long anyway, and would only be slow to tokenise.
        text = prompt.strip()[: limit * _MAX_CHARACTERS_PER_TOKEN]
        text = " " + text.encode(errors="replace").decode()
        ids = []
        for piece in re.split(r"(?<=<\|)", text):  # So that "<|de|>" is not a control token.
            ids += self._tokenizer.encode(piece, add_special_tokens=False)
        if len(ids) > limit:
            raise InputError(f"Whisper's prompt can have at most {limit} tokens. Shorten it.")
        return (self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids)

    @torch.inference_mode()
    def transcribe(
        self, sound: Samples, options: DecodingOptions, pause: Callable[[], None]
    ) -> WindowTranscript:
        """Transcribes one window of sound. It calls `pause` between the decoder's steps."""
        if is_silent(sound):
            return WindowTranscript()
        if options.timestamps:
            return self._transcribe_with_times(sound, options, pause)
        tokens, language, is_cut = self._decode(self._spectrogram(sound), options, pause)
        if is_cut:  # Only with timestamps can decoding resume where the tokens ran out.
            with_times = replace(options, language=language, timestamps=True)
            retry = self._transcribe_with_times(sound, with_times, pause)
            if retry.tokens and (not retry.is_cut or len(retry.tokens) > len(tokens)):
                return replace(retry, segments=())
        return WindowTranscript(self._text(tokens), tuple(tokens), language, is_cut)

    def _transcribe_with_times(
        self, sound: Samples, options: DecodingOptions, pause: Callable[[], None]
    ) -> WindowTranscript:
        """Transcribes each stretch between silences alone, since Whisper's times skip silence."""
        segments: list[Segment] = []
        tokens: list[int] = []
        is_cut = False
        for first, last in sounding_stretches(sound, self.rate):
            offset = first / self.rate
            stretch = self._transcribe_stretch(sound[first:last], offset, options, pause)
            options = replace(options, language=stretch.language)
            segments += stretch.segments
            tokens += stretch.tokens
            is_cut |= stretch.is_cut
        text = "".join(segment.text for segment in segments)
        return WindowTranscript(text, tuple(tokens), options.language, is_cut, tuple(segments))

    def _transcribe_stretch(
        self, sound: Samples, offset: float, options: DecodingOptions, pause: Callable[[], None]
    ) -> WindowTranscript:
        """Transcribes a stretch that begins `offset` seconds into its window.

        Whisper may stop after any segment, and must then be started again from that one's end.
        """
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        features = self._spectrogram(sound)
        first_timestamp = self._config.no_timestamps_token_id + 1
        samples_per_step: int = _FRAMES_PER_TIMESTAMP * self._feature_extractor.hop_length

        def seconds_at(step: int) -> float:
            return offset + min(step * samples_per_step, len(sound)) / self.rate

        segments: list[Segment] = []
        text_tokens: list[int] = []
        seek = 0  # In timestamp steps, where the sound that is still to be transcribed begins.
        ends_cut = False
        while True:
            rest = sound[seek * samples_per_step :]
            if len(rest) <= samples_per_step or is_silent(rest):
                break
            skipped_frames = _FRAMES_PER_TIMESTAMP * seek
            shifted = torch.nn.functional.pad(features[..., skipped_frames:], (0, skipped_frames))
            tokens, language, is_cut = self._decode(shifted, options, pause)
            if not tokens:
                break
            options = replace(options, language=language)
            code = self._language_codes.get(language or -1, "en")
            spans, resume_at = spans_of(tokens, first_timestamp, is_cut)
            for span in spans:
                segment = Segment(
                    start=seconds_at(seek + span.start),
                    end=seconds_at(seek + span.end),
                    text=self._text(span.tokens),
                    language=LANGUAGES.get(code, code),
                )
                segments.append(segment)
                text_tokens += span.tokens
            if resume_at is None:
                ends_cut = is_cut
                break
            seek += resume_at
        text = "".join(segment.text for segment in segments)
        return WindowTranscript(
            text, tuple(text_tokens), options.language, ends_cut, tuple(segments)
        )

    def _spectrogram(self, sound: Samples) -> Tensor:
        features = self._feature_extractor(sound, sampling_rate=self.rate, return_tensors="pt")
        spectrogram: Tensor = features.input_features.to(self.model.device, self.model.dtype)
        return spectrogram

    def _decode(
        self, features: Tensor, options: DecodingOptions, pause: Callable[[], None]
    ) -> tuple[list[int], int | None, bool]:
        """Returns the tokens, their language, and whether they reached Whisper's limit.

        It does not call `generate`, which runs the encoder and its projections twice to detect
        the language.
        """
        from transformers import DynamicCache, EncoderDecoderCache

        model = self.model
        config = self._config
        encoded = model.model.encoder(features)[0]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

        def forward(tokens: list[int]) -> Tensor:
            pause()
            ids = torch.tensor([tokens], device=model.device)
            states = model.model.decoder(ids, None, encoded, cache, use_cache=True)[0]
            logits: Tensor = model.proj_out(states[0, -1:])[0]
            return logits.float()

        # The first step tells whether there is speech, and in which language.
        logits = forward([config.decoder_start_token_id])
        no_speech_token = config.no_timestamps_token_id - 1
        no_speech = float(logits.softmax(0)[no_speech_token])
        if np.isnan(no_speech):
            raise OmniError(f"Whisper made NaN in {model.dtype}. Choose the dtype float32.")
        language = options.language
        if language is None and self._languages:
            candidates = list(self._languages.values())
            language = candidates[int(logits[candidates].argmax())]

        no_timestamps = None if options.timestamps else config.no_timestamps_token_id
        prefix = [token for token in (language, options.task, no_timestamps) if token is not None]
        room = model.config.max_target_positions - len(options.prompt) - 1 - len(prefix)
        if options.prompt:  # It goes before the start token, so the decoder must begin again.
            cache = EncoderDecoderCache(DynamicCache(), cache.cross_attention_cache)
            prefix = [*options.prompt, config.decoder_start_token_id, *prefix]
        if prefix:  # An English-only model that writes timestamps has none.
            logits = forward(prefix)
        tokens, mean_log_probability = self._generate(forward, logits, room, options)

        text_length = len(tokens)
        if options.timestamps:
            text_length -= sum(token > config.no_timestamps_token_id for token in tokens)
        if _is_hallucinated(no_speech, mean_log_probability, text_length):
            return [], None, False
        return tokens, language, len(tokens) == room

    def _generate(
        self,
        forward: Callable[[list[int]], Tensor],
        logits: Tensor,
        room: int,
        options: DecodingOptions,
    ) -> tuple[list[int], float]:
        """Returns up to `room` tokens, the first from `logits`, and their mean log-probability."""
        from transformers import WhisperTimeStampLogitsProcessor

        timestamp_rules = WhisperTimeStampLogitsProcessor(self._config, begin_index=0)
        timestamp_rules.eos_token_id = min(self._end_tokens)  # It cannot take a list.
        suppression = torch.zeros_like(logits)
        suppression[self._config.suppress_tokens or []] = -torch.inf
        tokens: list[int] = []
        total_log_probability = 0.0
        while len(tokens) < room:
            if tokens:
                logits = forward(tokens[-1:]) + suppression
            else:
                logits = logits + suppression
                logits[self._config.begin_suppress_tokens or []] = -torch.inf
            if options.timestamps:
                so_far: Any = torch.tensor([tokens], dtype=torch.long)
                logits = timestamp_rules(so_far, logits[None])[0]
            token, log_probability = _sample(logits.log_softmax(0), options)
            total_log_probability += log_probability
            if token in self._end_tokens:
                break
            tokens.append(token)
        return tokens, total_log_probability / (len(tokens) + 1)

    def _text(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


def _sample(log_probabilities: Tensor, options: DecodingOptions) -> tuple[int, float]:
    """Returns a token and its log-probability.

    It samples by adding Gumbel noise, since dividing by a tiny temperature would overflow.
    """
    scores = log_probabilities
    if options.temperature:
        noise = torch.empty(len(scores)).exponential_(generator=options.generator).clamp_min(1e-30)
        scores = scores - options.temperature * noise.log().to(scores.device)
    token = int(scores.argmax())
    return token, float(log_probabilities[token])


def _is_hallucinated(no_speech: float, mean_log_probability: float, length: int) -> bool:
    """Returns whether a transcript is of a sound that has no speech in it."""
    if no_speech <= _NO_SPEECH_PROBABILITY:
        return False
    if mean_log_probability < _LOW_LOG_PROBABILITY:
        return True
    # Whisper's usual test, above, lets through the few words, such as "you", that it hears in hiss.
    return length <= _FEW_TOKENS and no_speech > math.exp(mean_log_probability)
