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
    Progress,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.omnivoice.model import check_omnivoice, load_omnivoice, speak
from omni_core.families.omnivoice.reference import References
from omni_core.kernels.selection import selector_of
from omni_core.media.audio import check_audio
from omni_core.options.checks import text
from omni_core.plugin.errors import unknown
from omni_core.stages.transcribe.stage import TranscribeStage

WHISPER = "openai/whisper-small"
_RANGES = {"speed": (0.25, 4), "guidance_scale": (0, 100)}


class OmniVoiceStage(Stage):
    takes = (Text,)
    makes = Audio
    options = ("ref_audio", "ref_text", "instructions", "language", "num_inference_steps", *_RANGES)

    def __init__(self, setup: StageSetup) -> None:
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        self.check_settings(setup)
        values, self._cores = config.values, cores
        self._model = load_omnivoice(
            config.model or "", config.settings, selector.platform.device()
        )
        self.components, self._references = {"model": self._model}, References(self._model)
        self._defaults = values.get("default_sampling_params") or {}
        self._whisper_name = values.get("transcribe_model") or WHISPER
        # The stage's revision and variant are OmniVoice's, and mean nothing for Whisper.
        settings = replace(config.settings, revision=None, variant=None)
        listener = replace(config, model=self._whisper_name, settings=settings, values={})
        self._open_whisper = partial(TranscribeStage, replace(setup, **listener.spec_fields()))
        self._whisper = self._open_whisper() if values.get("transcribe_model") else None

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        """Refuses the keys that OmniVoice cannot honour."""
        config = StageConfig.from_spec(spec)
        values = config.values
        if values.get("voice"):
            raise InputError(
                "OmniVoice has no named voices. In place of `voice`, give `ref_audio` in "
                "`default_sampling_params`."
            )
        if (values.get("max_num_seqs") or 1) > 1:
            raise InputError("OmniVoice runs one request at a time. Remove `max_num_seqs`.")

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_omnivoice, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        for name in request.options.keys() - set(self.options):
            raise unknown("option for OmniVoice:", name, self.options)
        if request.upstream is None and not (request.prompt or "").strip():
            raise InputError("There is no text to say. Give it with --prompt.")
        _arguments(request)
        if (source := self._reference(request)[0]) is not None:
            check_audio(source)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        model, arguments, done = self._model, _arguments(request), count()
        (source, transcript), steps = self._reference(request), arguments["num_step"]

        def on_step() -> None:
            step = next(done)  # A long text takes several passes, whose number is not known.
            self._report(emit, step + 1, steps * max(request.n, step // steps + 1))

        voice = None
        if source is not None:
            with self._cores.turn():
                voice = self._references.prompt(source, transcript, partial(self._hear, emit))
        for sample in range(request.n):
            sound = np.zeros(0, np.float32)
            if any(map(str.isalnum, arguments["text"])):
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
        self._model = self._whisper = None
        self.components, self._references = {}, References(None)

    def _report(self, emit: Callable[[Chunk], None], step: int, total: int) -> None:
        with self._cores.aside():
            emit(Progress(step=step, total=total))

    def _hear(self, emit: Callable[[Chunk], None], sound: Audio) -> str:
        pieces = []

        def note(chunk: Chunk) -> None:
            pieces.append(chunk.text if isinstance(chunk, Text) else "")
            emit(Chunk())

        self._whisper = self._whisper or self._open_whisper()
        with self._cores.aside():
            self._whisper.run(Request(seed=0, input=sound), note)
        return "".join(pieces).strip()

    def _reference(self, request: Request) -> tuple[object, str | None]:
        """The recording, and its transcript. A default transcript is only the default one's."""
        source, transcript = request.options.get("ref_audio"), _words(request, "ref_text")
        is_default = isinstance(source, str) and source == self._defaults.get("ref_audio")
        if request.input is not None:
            if source is not None and not is_default:
                raise InputError("Give the reference recording once: as the input, or `ref_audio`.")
            source, is_default = request.input, False
        is_inherited = request.options.get("ref_text") == self._defaults.get("ref_text")
        if source is None and transcript:
            raise InputError("`ref_text` is the transcript of `ref_audio`. Give both, or neither.")
        if is_inherited and not is_default and "ref_audio" in self._defaults:
            return source, None
        return source, transcript


def _arguments(request: Request) -> dict[str, Any]:
    """For the makers' `generate`."""
    from omnivoice.models import omnivoice as makers

    defaults, given = makers.OmniVoiceGenerationConfig(), request.options
    numbers = {"speed": 1.0, "guidance_scale": defaults.guidance_scale}
    for name, (low, high) in _RANGES.items():
        numbers[name] = value = given.get(name, numbers[name])
        if isinstance(value, bool) or not (isinstance(value, int | float) and low <= value <= high):
            raise InputError(f"`{name}` must be from {low} to {high}, not {value!r:.40}.")
    try:
        makers._resolve_instruct(instructions := _words(request, "instructions"))
    except ValueError as error:
        raise InputError(f"`instructions`: {' '.join(str(error).split())}") from error
    return numbers | {
        "text": _encodable(request.prompt or ""),
        "language": _language(_words(request, "language")),
        "instruct": instructions,
        "num_step": given.get("num_inference_steps", defaults.num_step),
    }


def _language(name: str | None) -> str | None:
    """The makers' code would only log a language that it does not know."""
    from omnivoice.utils.lang_map import LANG_IDS, LANG_NAME_TO_ID

    if name is None or (name := name.lower()) == "auto":
        return None
    code: str = LANG_NAME_TO_ID.get(name, name.replace("_", "-").partition("-")[0])
    if code not in LANG_IDS:
        raise InputError(f"OmniVoice has no language {name!r:.80}. Give one such as en or English.")
    return code


def _words(request: Request, name: str) -> str | None:
    return _encodable(text(name, request.options.get(name, ""))).strip() or None


def _encodable(words: str) -> str:
    return words.encode(errors="replace").decode()
