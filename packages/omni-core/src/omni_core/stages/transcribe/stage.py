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
    Notice,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.whisper import check_whisper
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.selection import selector_of
from omni_core.media.audio import Samples, check_audio, read_audio
from omni_core.media.damage import Damage
from omni_core.plugin.errors import unknown
from omni_core.stages.transcribe.whisper import Start, Whisper

_PAUSE_SECONDS = 0.3
_DAMAGE_REMEDY = (
    "Give a whole copy of it, or --option skip_damaged=true to transcribe what remains."
)


class TranscribeStage(Stage):
    takes = (Audio,)
    makes = Text
    transcribes = True
    # A pipeline gives an option to every stage that names it, and `temperature` is the answer's.
    options = ("language", "task", "timestamps", "transcript_temperature", "skip_damaged")

    def __init__(self, setup: StageSetup) -> None:
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        self._cores = cores
        self._whisper = Whisper(config.model or "", config.settings, selector)
        self.concurrency = config.values.get("max_num_seqs") or 4
        self._language = config.values.get("language") or self._whisper.default_language
        self._whisper.start(self._language, None, None)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_whisper, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        self._start(request)
        damage = _damage(request)
        if request.upstream is None:
            check_audio(request.input, damage)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        whisper, start = self._whisper, self._start(request)
        damage, begun, reason, passed = _damage(request), False, "stop", 0

        def pause() -> None:
            with self._cores.aside():
                emit(Chunk())

        with closing(read_audio(request.input, whisper.rate, damage)) as blocks:
            for window, is_last in windows(blocks, whisper.window, whisper.rate):
                emit(Chunk())
                with self._cores.turn():
                    heard = whisper.hear(window, start, pause)
                if heard.tokens:
                    start = replace(start, language=heard.language)
                offset = passed / whisper.rate
                for segment in heard.segments:
                    emit(replace(segment, start=offset + segment.start, end=offset + segment.end))
                passed += len(window)
                if heard.is_cut:
                    emit(_cut_notice(offset, passed / whisper.rate))
                if is_last and (notice := damage.notice()):
                    emit(notice)
                text = heard.text if begun else heard.text.lstrip()
                begun, reason = begun or bool(text), "length" if heard.is_cut else reason
                if text or is_last:
                    piece = Text(sample=0, text=text, tokens=heard.tokens)
                    piece = replace(piece, finish_reason=reason if is_last else None)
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

    def close(self) -> None:
        self._whisper.model = None

    def _start(self, request: Request) -> Start:
        for name in request.options.keys() - set(self.options):
            raise unknown("option for transcription:", name, self.options)
        if request.upstream is None and request.input is None:
            raise InputError("There is no sound to transcribe. Give it with --input FILE.")
        language = request.options.get("language", self._language)
        timestamps = _flag(request, "timestamps")
        heat = request.options.get("transcript_temperature", 0)
        if heat is True or not (isinstance(heat, int | float) and 0 <= heat <= 1):
            raise InputError(f"`transcript_temperature` must be from 0 to 1, not {heat!r}.")
        if heat and request.n > 1:
            raise InputError("`transcript_temperature` gives one sample at a time. Leave out `n`.")
        return replace(
            self._whisper.start(language, request.options.get("task"), request.prompt),
            timestamps=timestamps,
            temperature=heat,
            generator=torch.Generator().manual_seed(request.seed),
        )


def _flag(request: Request, name: str) -> bool:
    value = request.options.get(name, False)
    if not isinstance(value, bool):
        raise InputError(f"`{name}` must be true or false, not {value!r}.")
    return value


def _damage(request: Request) -> Damage:
    return Damage(is_allowed=_flag(request, "skip_damaged"), remedy=_DAMAGE_REMEDY)


def _cut_notice(start: float, end: float) -> Notice:
    return Notice(
        code="transcript_cut",
        message=f"Whisper ran out of tokens between {start:.1f} s and {end:.1f} s, so words there "
        "may be missing or repeated. Try a shorter prompt, or a temperature of 0.2.",
    )


def windows(blocks: Iterable[Samples], length: int, rate: int) -> Iterator[tuple[Samples, bool]]:
    """Each sample is in exactly one window. Gives each, and whether it is the last."""
    held, width = np.zeros(0, np.float32), int(_PAUSE_SECONDS * rate)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > length:
            energy = np.square(held[length // 2 : length], dtype=np.float64).cumsum()
            end = length - width // 2 - int((energy[width:] - energy[:-width])[::-1].argmin())
            yield held[:end], False
            held = held[end:]
    yield held, True
