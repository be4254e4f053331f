"""The speech stage, which reads text aloud with Piper's voices."""

import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from omni_core.api import InputError, MemoryEstimate, Platform, Request, StageSetup, StageSpec
from omni_core.config.deploy.resolved import StageConfig
from omni_core.options.speech import SPEAKER_SEPARATOR, SpeechOptions
from omni_core.stages.speech.onnx_runtime import describe_session, require_piper
from omni_core.stages.speech.piper_narrator import PiperNarrator
from omni_core.stages.speech.piper_voice import PiperModel
from omni_core.stages.speech.reading import ReadingStage
from omni_core.stages.speech.voices import HUB_VOICES, VoiceCatalog

MAX_VOICES = 4
"""How many voices stay loaded, including the default."""
_LARGE_VOICE_BYTES = 120 * 10**6
_LONGEST_CALL_BYTES = 450 * 10**6  # See `MAX_WINDOW`.


class SpeechStage(ReadingStage):
    """A SpeechStage reads text aloud with a Piper voice."""

    options_model = SpeechOptions

    def __init__(self, setup: StageSetup) -> None:
        require_piper()
        super().__init__(setup)
        self._catalog, self._default_name, self._default_speaker = _configured_voice(setup)
        self._default_voice: Any = self._load(self._default_name)
        self._catalog.speaker_number(self._default_name, self._default_speaker)
        self._load_cached = lru_cache(MAX_VOICES - 1)(self._load)
        self._load_lock = threading.Lock()

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        catalog, name, _ = _configured_voice(spec)
        size = catalog.size(name)
        return MemoryEstimate(
            weight_bytes=size or _LARGE_VOICE_BYTES,
            working_bytes=_LONGEST_CALL_BYTES,
            on_host=True,
            note=None if size else "its voice is taken to be a large one, until it is downloaded",
        )

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        catalog, name, speaker = _configured_voice(spec)
        catalog.check_exists(name)
        catalog.check_speaker(name, speaker)

    def check_options(self, request: Request) -> None:
        self._catalog.check_speaker(*self._voice_and_speaker(request))

    def narrators(self, request: Request) -> list[PiperNarrator]:
        name, speaker = self._voice_and_speaker(request)
        number = self._catalog.speaker_number(name, speaker)
        voice = self._voice(name)
        return [PiperNarrator(voice, number, request.seed + i) for i in range(request.n)]

    def effective(self) -> Mapping[str, Any]:
        voice = self._default_name
        if self._default_speaker is not None:
            voice += SPEAKER_SEPARATOR + self._default_speaker
        return {
            "voice": voice,
            "voices": self._catalog.downloaded(),
            **describe_session(self._default_voice.decoder),
            "max_num_seqs": self.concurrency,
        }

    def close(self) -> None:
        self._default_voice = None
        self._load_cached.cache_clear()

    def _load(self, name: str) -> PiperModel:
        return PiperModel(*self._catalog.files(name))

    def _voice(self, name: str) -> Any:
        if name == self._default_name:
            return self._default_voice
        with self._load_lock:
            return self._load_cached(name)

    def _voice_and_speaker(self, request: Request) -> tuple[str, str | int | None]:
        options = SpeechOptions.parse(request.options)
        name, speaker = self._default_name, self._default_speaker
        if options.voice is not None:
            name, speaker = self._catalog.parse(options.voice)
            if speaker is not None and options.speaker is not None:
                raise InputError("Name the speaker once: in `voice`, or as `speaker`.")
        return name, speaker if options.speaker is None else options.speaker


def _configured_voice(spec: StageSpec) -> tuple[VoiceCatalog, str, str | None]:
    """Returns a stage's voices, the name of its default one, and any speaker that it names."""
    config = StageConfig.from_spec(spec)
    catalog = VoiceCatalog(config.model or HUB_VOICES, config.settings)
    return catalog, *catalog.parse(config.values.get("voice") or catalog.default)
