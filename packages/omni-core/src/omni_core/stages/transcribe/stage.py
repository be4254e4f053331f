"""The transcription stage: stock Whisper, one window at a time, with windows cut at pauses."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    MemoryEstimate,
    Notice,
    Platform,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.whisper import check_whisper
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.parking import ParkedTensors
from omni_core.kernels.selection import selector_of
from omni_core.media.audio import check_audio, read_audio
from omni_core.media.damage import Damage
from omni_core.media.samples import Samples
from omni_core.options.transcribe import TranscribeOptions
from omni_core.stages.transcribe.memory import estimate_whisper
from omni_core.stages.transcribe.whisper import DecodingOptions, Whisper

_DEFAULT_CONCURRENCY = 4
_PAUSE_SECONDS = 0.3
"""A window ends in its quietest stretch of this length."""
_DAMAGE_REMEDY = (
    "Give a whole copy of it, or --option skip_damaged=true to transcribe what remains."
)


class TranscribeStage(Stage):
    """A TranscribeStage writes down what is said in a recording of any length."""

    takes = (Audio,)
    makes = Text
    transcribes = True
    options_model = TranscribeOptions

    def __init__(self, setup: StageSetup) -> None:
        config = StageConfig.from_spec(setup)
        self._cores = setup.cores
        self._platform = setup.platform
        self._whisper = Whisper(config.model or "", config.settings, selector_of(setup))
        self.components = {"model": self._whisper.model}
        self.concurrency = config.values.get("max_num_seqs") or _DEFAULT_CONCURRENCY
        self._language = config.values.get("language") or self._whisper.default_language
        self._whisper.decoding_options(
            self._language, None, None
        )  # It refuses a language that it lacks.

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        concurrency = config.values.get("max_num_seqs") or _DEFAULT_CONCURRENCY
        return estimate_whisper(config.model or "", config.settings, concurrency)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_whisper, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        options = TranscribeOptions.parse(request.options)
        self._decoder_start(request, options)
        if request.upstream is None:
            check_audio(request.input, _damage_policy(options))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        whisper = self._whisper
        options = TranscribeOptions.parse(request.options)
        start = self._decoder_start(request, options)
        damage = _damage_policy(options)
        has_text = False
        finish_reason = "stop"
        position = 0  # In samples of the recording.

        def pause() -> None:
            with self._cores.aside():
                emit(Chunk())

        with closing(read_audio(request.input, whisper.rate, damage)) as blocks:
            for window, is_last in windows(blocks, whisper.window, whisper.rate):
                emit(Chunk())
                with self._cores.turn():
                    heard = whisper.transcribe(window, start, pause)
                if heard.tokens:
                    start = replace(start, language=heard.language)
                offset = position / whisper.rate
                position += len(window)
                for segment in heard.segments:
                    emit(replace(segment, start=offset + segment.start, end=offset + segment.end))
                if heard.is_cut:
                    finish_reason = "length"
                    emit(_cut_notice(offset, position / whisper.rate))
                damage_notice = damage.notice() if is_last else None
                if damage_notice:
                    emit(damage_notice)
                text = heard.text if has_text else heard.text.lstrip()
                if text or is_last:
                    has_text = True
                    ending = finish_reason if is_last else None
                    piece = Text(sample=0, text=text, tokens=heard.tokens, finish_reason=ending)
                    for sample in range(request.n):  # Decoding is greedy, so they are alike.
                        emit(replace(piece, sample=sample))

    def effective(self) -> Mapping[str, Any]:
        model = self._whisper.model
        return {
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": model.device.type,
            "language": self._language,
            "max_num_seqs": self.concurrency,
        }

    def sleep(self) -> Callable[[], None]:
        return ParkedTensors(self, self._platform).restore

    def close(self) -> None:
        self._whisper.model = None
        self.components = {}

    def _decoder_start(self, request: Request, options: TranscribeOptions) -> DecodingOptions:
        """Checks a request, and returns how Whisper begins to decode each of its windows."""
        if request.upstream is None and request.input is None:
            raise InputError("There is no sound to transcribe. Give it with --input FILE.")
        if options.transcript_temperature and request.n > 1:
            raise InputError("`transcript_temperature` gives one sample at a time. Leave out `n`.")
        language = self._language if options.language is None else options.language
        return replace(
            self._whisper.decoding_options(language, options.task, request.prompt),
            timestamps=options.timestamps,
            temperature=options.transcript_temperature,
            generator=torch.Generator().manual_seed(request.seed),
        )


def _damage_policy(options: TranscribeOptions) -> Damage:
    return Damage(is_allowed=options.skip_damaged, remedy=_DAMAGE_REMEDY)


def _cut_notice(start: float, end: float) -> Notice:
    return Notice(
        code="transcript_cut",
        message=f"Whisper ran out of tokens between {start:.1f} s and {end:.1f} s, so words there "
        "may be missing or repeated. Try a shorter prompt, or a temperature of 0.2.",
    )


def windows(blocks: Iterable[Samples], length: int, rate: int) -> Iterator[tuple[Samples, bool]]:
    """Yields windows of up to `length` samples, and with each whether it is the last.

    Each sample is in exactly one window. A window ends at the quietest pause in its second half.
    """
    pending = np.zeros(0, np.float32)
    pause = int(_PAUSE_SECONDS * rate)
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > length:
            total_energy = np.square(pending[length // 2 : length], dtype=np.float64).cumsum()
            pause_energies = total_energy[pause:] - total_energy[:-pause]
            from_end = int(pause_energies[::-1].argmin())  # Of equal pauses, this is the latest.
            end = length - pause // 2 - from_end
            yield pending[:end], False
            pending = pending[end:]
    yield pending, True
