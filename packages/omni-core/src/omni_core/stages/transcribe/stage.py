"""The transcription stage: it reads a recording, and has the engine transcribe its speech."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    MemoryEstimate,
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
from omni_core.kernels.selection import selector_of
from omni_core.media.audio import check_audio, read_audio
from omni_core.media.damage import Damage
from omni_core.media.files import is_pipe
from omni_core.media.silero import FRAME_SAMPLES, SAMPLE_RATE
from omni_core.options.transcribe import TranscribeOptions
from omni_core.stages.transcribe.engine import WhisperEngine
from omni_core.stages.transcribe.loading import load_model
from omni_core.stages.transcribe.memory import estimate_whisper
from omni_core.stages.transcribe.spectrogram import LogMel
from omni_core.stages.transcribe.vocabulary import Vocabulary
from omni_core.stages.transcribe.voice_detector import VoiceDetector, has_sound
from omni_core.stages.transcribe.window_decoding import RecordingState
from omni_core.stages.transcribe.window_queue import WindowQueue
from omni_core.stages.transcribe.windows import WindowCutter
from omni_core.stages.transcribe.writer import TranscriptWriter

_DEFAULT_MAX_WINDOWS = 8
_LIVE_FRAMES = 64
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
        model, processor = load_model(config.model or "", config.settings, selector_of(setup))
        self.components = {"model": model.model}
        self.concurrency = config.values.get("max_num_seqs") or _DEFAULT_MAX_WINDOWS
        self._vocabulary = Vocabulary(
            processor.tokenizer, model.model.generation_config, model.text_positions
        )
        self._language = config.values.get("language") or self._vocabulary.default_language
        self._vocabulary.conditions(self._language, None, None)  # It refuses an unknown language.
        self._window_frames = processor.feature_extractor.n_samples // FRAME_SAMPLES
        self._engine: Any = WhisperEngine(
            model,
            self._vocabulary,
            LogMel(processor.feature_extractor),
            setup.cores,
            self.concurrency,
        )

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        max_windows = config.values.get("max_num_seqs") or _DEFAULT_MAX_WINDOWS
        return estimate_whisper(config.model or "", config.settings, max_windows)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_whisper, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        options = TranscribeOptions.parse(request.options)
        self._recording(request, options)
        if request.upstream is None:
            check_audio(request.input, _damage_policy(options))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        options = TranscribeOptions.parse(request.options)
        recording = self._recording(request, options)
        damage = _damage_policy(options)
        writer = TranscriptWriter(emit, request.n, options)
        cutter = self._cutter(request.input, options)
        with (
            closing(read_audio(request.input, SAMPLE_RATE, damage, writer.start)) as blocks,
            closing(WindowQueue(self._engine, recording, writer)) as queue,
        ):
            for block in writer.measured(blocks):
                queue.add(cutter.feed(block))
            queue.add(cutter.finish())
            queue.finish()
        if damage_notice := damage.notice():
            emit(damage_notice)
        writer.finish()

    def failure(self) -> str | None:
        reason: str | None = self._engine and self._engine.failure()
        return reason

    def effective(self) -> Mapping[str, Any]:
        model = self._engine.model
        return {
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": model.device.type,
            "language": self._language,
            "max_num_seqs": self.concurrency,
        }

    def sleep(self) -> Callable[[], None]:
        wake: Callable[[], None] = self._engine.sleep(self)
        return wake

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._engine = None
        self.components = {}

    def _recording(self, request: Request, options: TranscribeOptions) -> RecordingState:
        """Checks a request, and returns how its windows are to be decoded."""
        if request.upstream is None and request.input is None:
            raise InputError("There is no sound to transcribe. Give it with --input FILE.")
        temperature = options.transcript_temperature
        if temperature and request.n > 1:
            raise InputError("`transcript_temperature` gives one sample at a time. Leave out `n`.")
        if temperature and options.beam_size > 1:
            raise InputError("A beam search has no temperature. Leave out one or the other.")
        language = self._language if options.language is None else options.language
        return RecordingState(
            conditions=self._vocabulary.conditions(language, options.task, request.prompt),
            beam_size=options.beam_size,
            temperature=temperature,
            # The fallback's draws must not make a transcript differ from one run to the next.
            seed=request.seed if temperature else 0,
            has_voice_detector=options.vad,
        )

    def _cutter(self, source: object, options: TranscribeOptions) -> WindowCutter:
        detect = partial(self._engine.on_host, VoiceDetector()) if options.vad else has_sound
        # A pipe may be live, and then its text must not wait for another 30 s of audio.
        frames_at_once = _LIVE_FRAMES if is_pipe(source) else self._window_frames
        return WindowCutter(detect, self._window_frames, frames_at_once)


def _damage_policy(options: TranscribeOptions) -> Damage:
    return Damage(is_allowed=options.skip_damaged, remedy=_DAMAGE_REMEDY)
