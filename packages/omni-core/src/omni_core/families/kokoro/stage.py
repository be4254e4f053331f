"""The speech stage for Kokoro, which reads text as omni's own does, in Kokoro's voices."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from omni_core.api import MemoryEstimate, Platform, Request, StageSetup, StageSpec
from omni_core.checkpoints.find import file_bytes, open_model
from omni_core.checkpoints.repository import Repository
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.kokoro.model import KokoroModel, KokoroNarrator, graph_name
from omni_core.families.kokoro.phonemes import LANGUAGES
from omni_core.families.kokoro.voices import KokoroVoices, find_voice
from omni_core.options.speech import SpeedOptions, VoiceOptions
from omni_core.stages.speech.onnx_runtime import describe_session, require_piper
from omni_core.stages.speech.reading import ReadingStage

_LONGEST_CALL_BYTES = 600 * 10**6  # See `MAX_PHONEMES`.


class KokoroOptions(SpeedOptions, VoiceOptions):
    """KokoroOptions choose a voice and its speed."""


class KokoroStage(ReadingStage):
    """A KokoroStage reads text aloud with Kokoro."""

    options_model = KokoroOptions

    def __init__(self, setup: StageSetup) -> None:
        require_piper("kokoro")
        super().__init__(setup)
        config = StageConfig.from_spec(setup)
        self._voices, self._default_name = _configured_voice(config)
        # The voice comes first, since it is small, and a wrong name should not cost a download.
        self._default_styles = self._voices.styles(self._default_name)
        load = partial(KokoroModel, variant=config.settings.variant)
        self._model: Any = open_model(config.model or "", config.settings.revision, load)

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)

        def measure(repository: Repository) -> int:
            return file_bytes(repository, [graph_name(repository, config.settings.variant)])

        size = open_model(config.model or "", config.settings.revision, measure)
        return MemoryEstimate(weight_bytes=size, working_bytes=_LONGEST_CALL_BYTES, on_host=True)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        voices, name = _configured_voice(config)

        def check(repository: Repository) -> None:
            graph_name(repository, config.settings.variant)
            if name not in voices.on_disk():
                find_voice(name, repository)

        open_model(config.model or "", config.settings.revision, check)

    def check_options(self, request: Request) -> None:
        self._voice_name(request)

    def narrators(self, request: Request) -> list[KokoroNarrator]:
        name = self._voice_name(request)
        styles = self._default_styles if name == self._default_name else self._voices.styles(name)
        return [KokoroNarrator(self._model, styles, LANGUAGES[name[0]])] * request.n

    def effective(self) -> Mapping[str, Any]:
        languages = {name: LANGUAGES[name[0]] for name in sorted(self._voices.on_disk())}
        return {
            "voice": self._default_name,
            "voices": {name: [spoken.code, spoken.name] for name, spoken in languages.items()},
            **describe_session(self._model.session),
            "max_num_seqs": self.concurrency,
        }

    def close(self) -> None:
        self._model = None

    def _voice_name(self, request: Request) -> str:
        name = KokoroOptions.parse(request.options).voice
        return self._default_name if name is None else self._voices.check(name)


def _configured_voice(config: StageConfig) -> tuple[KokoroVoices, str]:
    voices = KokoroVoices(config.model or "", config.settings.revision)
    return voices, voices.check(config.values.get("voice") or voices.default())
