"""The speech stage for OmniVoice: any voice, cloned from a recording or described in words."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    MemoryEstimate,
    Platform,
    Progress,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.omnivoice.model import (
    check_omnivoice,
    estimate_omnivoice,
    load_omnivoice,
    speak,
)
from omni_core.families.omnivoice.options import OmniVoiceOptions
from omni_core.families.omnivoice.reference import VoicePromptCache
from omni_core.internals.voice_cloning import check_voice_description
from omni_core.media.audio import check_audio
from omni_core.stages.transcribe.memory import estimate_whisper
from omni_core.stages.transcribe.stage import TranscribeStage

WHISPER = "openai/whisper-small"
"""It transcribes a reference recording, unless the stage names a `transcribe_model`."""


class OmniVoiceStage(Stage):
    """An OmniVoiceStage speaks a whole text at once, on the makers' own code."""

    takes = (Text,)
    makes = Audio
    options_model = OmniVoiceOptions

    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        config = StageConfig.from_spec(setup)
        self._cores = setup.cores
        self._model = load_omnivoice(config.model or "", config.settings, setup.platform.device())
        self._references = VoicePromptCache(self._model)
        self.components = {"model": self._model}
        self._defaults = config.values.get("default_sampling_params") or {}
        configured_whisper = config.values.get("transcribe_model")
        self._whisper_name = configured_whisper or WHISPER
        # The stage's revision and variant are OmniVoice's, and mean nothing for Whisper.
        settings = replace(config.settings, revision=None, variant=None)
        values = {"max_num_seqs": 1}
        whisper_config = replace(config, model=self._whisper_name, settings=settings, values=values)
        whisper_setup = replace(setup, **whisper_config.spec_fields())
        self._open_whisper = partial(TranscribeStage, whisper_setup)
        self._whisper = self._open_whisper() if configured_whisper else None

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        values = StageConfig.from_spec(spec).values
        if values.get("voice"):
            raise InputError(
                "OmniVoice has no named voices. In place of `voice`, give `ref_audio` in "
                "`default_sampling_params`."
            )

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        measure = partial(estimate_omnivoice, settings=config.settings)
        estimate = open_model(config.model or "", config.settings.revision, measure)
        if not config.values.get("transcribe_model"):
            return replace(estimate, note="Whisper, which loads on first use, is left out")
        settings = replace(config.settings, revision=None, variant=None)
        whisper = estimate_whisper(config.values["transcribe_model"], settings, max_windows=1)
        return MemoryEstimate(
            weight_bytes=estimate.weight_bytes + whisper.weight_bytes,
            working_bytes=max(estimate.working_bytes, whisper.working_bytes),
        )

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_omnivoice, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        options = OmniVoiceOptions.parse(request.options)
        if request.upstream is None and not (request.prompt or "").strip():
            raise InputError("There is no text to say. Give it with --prompt.")
        _generate_arguments(request, options)
        recording, _ = self._reference(request, options)
        if recording is not None:
            check_audio(recording)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        model = self._model
        options = OmniVoiceOptions.parse(request.options)
        arguments = _generate_arguments(request, options)
        recording, transcript = self._reference(request, options)
        steps = arguments["num_step"]
        step_numbers = count()

        def on_step() -> None:
            step = next(step_numbers)
            # A long text takes several passes, whose number is not known in advance.
            passes = max(request.n, step // steps + 1)
            with self._cores.aside():
                emit(Progress(step=step + 1, total=steps * passes))

        voice = None
        if recording is not None:
            with self._cores.turn():
                transcribe = partial(self._transcribe, emit)
                voice = self._references.prompt(recording, transcript, transcribe)
        has_words = any(character.isalnum() for character in arguments["text"])
        for sample in range(request.n):
            sound = np.zeros(0, np.float32)
            if has_words:
                with self._cores.turn():
                    seed = request.seed + sample
                    sound = speak(model, seed, on_step, voice_clone_prompt=voice, **arguments)
            emit(Audio(sample=sample, waveform=sound[None], sample_rate=model.sampling_rate))

    def effective(self) -> Mapping[str, Any]:
        return {
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "device": self._model.device.type,
            "transcribe_model": self._whisper_name,
        }

    def close(self) -> None:
        if self._whisper is not None:
            self._whisper.close()
        self._model = self._whisper = None
        self._references = VoicePromptCache(None)
        self.components = {}

    def _transcribe(self, emit: Callable[[Chunk], None], sound: Audio) -> str:
        pieces = []

        def collect(chunk: Chunk) -> None:
            if isinstance(chunk, Text):
                pieces.append(chunk.text)
            emit(Chunk())

        if self._whisper is None:
            self._whisper = self._open_whisper()
        with self._cores.aside():
            self._whisper.run(Request(seed=0, input=sound), collect)
        return "".join(pieces).strip()

    def _reference(self, request: Request, options: OmniVoiceOptions) -> tuple[object, str | None]:
        """Returns the recording of the voice to clone, and its transcript if that is known."""
        recording = options.ref_audio
        is_default = isinstance(recording, str) and recording == self._defaults.get("ref_audio")
        if request.input is not None:
            if recording is not None and not is_default:
                raise InputError("Give the reference recording once: as the input, or `ref_audio`.")
            recording = request.input
            is_default = False
        if recording is None and options.ref_text:
            raise InputError("`ref_text` is the transcript of `ref_audio`. Give both, or neither.")
        # The stage's default transcript is that of its default recording, and of no other.
        has_default_transcript = request.options.get("ref_text") == self._defaults.get("ref_text")
        if has_default_transcript and not is_default and "ref_audio" in self._defaults:
            return recording, None
        return recording, options.ref_text or None


def _generate_arguments(request: Request, options: OmniVoiceOptions) -> dict[str, Any]:
    """Returns the arguments of the makers' `generate`."""
    from omnivoice.models import omnivoice as makers

    defaults = makers.OmniVoiceGenerationConfig()
    instructions = options.instructions or None
    try:
        check_voice_description(makers, instructions)
    except ValueError as error:
        raise InputError(f"`instructions`: {' '.join(str(error).split())}") from error
    guidance = defaults.guidance_scale if options.guidance_scale is None else options.guidance_scale
    return {
        "text": (request.prompt or "").encode(errors="replace").decode(),  # No lone surrogates.
        "language": _language_code(options.language.lower()),
        "instruct": instructions,
        "speed": options.speed,
        "guidance_scale": guidance,
        "num_step": options.num_inference_steps or defaults.num_step,
    }


def _language_code(name: str) -> str | None:
    """Returns a language's code. It refuses an unknown one, which the makers would only log."""
    from omnivoice.utils.lang_map import LANG_IDS, LANG_NAME_TO_ID

    if name in ("", "auto"):
        return None
    code: str = LANG_NAME_TO_ID.get(name, name.replace("_", "-").partition("-")[0])
    if code not in LANG_IDS:
        raise InputError(f"OmniVoice has no language {name!r:.80}. Give one such as en or English.")
    return code
