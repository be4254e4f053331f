"""The speech stage: a Piper voice that says each sentence as soon as it has been written."""

import threading
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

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
from omni_core.config.deploy.resolved import StageConfig
from omni_core.options.speech import SpeechOptions
from omni_core.stages.speech.sentences import SentenceSplitter
from omni_core.stages.speech.voices import HUB_VOICES, Voice, VoiceCatalog, require_piper

MAX_VOICES = 4
"""How many voices stay loaded, including the default."""
_LARGE_VOICE_BYTES = 120 * 10**6
_LONGEST_CALL_BYTES = 450 * 10**6  # See `MAX_PHONEMES`.
_DEFAULT_CONCURRENCY = 16
"""It is high, since a request spends most of its time waiting for text."""


class SpeechStage(Stage):
    """A SpeechStage speaks text with a Piper voice, one sentence at a time."""

    takes = (Text,)
    makes = Audio
    streams_input = True
    options_model = SpeechOptions

    def __init__(self, setup: StageSetup) -> None:
        require_piper()
        config = StageConfig.from_spec(setup)
        self.concurrency = config.values.get("max_num_seqs") or _DEFAULT_CONCURRENCY
        self._cores = setup.cores
        self._catalog = VoiceCatalog(config.model or HUB_VOICES, config.settings)
        name = config.values.get("voice") or self._catalog.default
        self._default_name = self._catalog.check(name)
        self._default_voice: Any = self._load(self._default_name)
        self._load_cached = lru_cache(MAX_VOICES - 1)(self._load)
        self._load_lock = threading.Lock()

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        catalog = VoiceCatalog(config.model or HUB_VOICES, config.settings)
        size = catalog.size(config.values.get("voice") or catalog.default)
        return MemoryEstimate(
            weight_bytes=size or _LARGE_VOICE_BYTES,
            working_bytes=_LONGEST_CALL_BYTES,
            on_host=True,
            note=None if size else "its voice is taken to be a large one, until it is downloaded",
        )

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        catalog = VoiceCatalog(config.model or HUB_VOICES, config.settings)
        catalog.check_exists(config.values.get("voice") or catalog.default)

    def check(self, request: Request) -> None:
        self._voice_and_speed(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        name, speed = self._voice_and_speed(request)
        voice = self._voice(name)
        generators = [torch.Generator().manual_seed(request.seed + i) for i in range(request.n)]
        silent = set(range(request.n))

        def send(sample: int, sound: Any) -> None:
            silent.discard(sample)
            emit(Audio(sample=sample, waveform=sound[None], sample_rate=voice.sample_rate))

        for sample, sentence in _sentences(request):
            phrases = []
            for ids in voice.phrases(_normalized(sentence), speed):
                emit(Chunk())
                with self._cores.turn():
                    phrases.append(voice.say(ids, speed, generators[sample]))
            if phrases:
                send(sample, np.concatenate(phrases))
            else:
                emit(Chunk())
        for sample in sorted(silent):  # Its reader still gets a sound, of no length.
            send(sample, np.zeros(0, np.float32))

    def effective(self) -> Mapping[str, Any]:
        session = self._default_voice.session
        return {
            "voice": self._default_name,
            "voices": self._catalog.downloaded(),
            "dtype": {"tensor(float)": "float32"}.get(session.get_outputs()[0].type),
            "device": session.get_providers()[0].removesuffix("ExecutionProvider").lower(),
            "threads": session.get_session_options().intra_op_num_threads,
            "max_num_seqs": self.concurrency,
        }

    def close(self) -> None:
        self._default_voice = None
        self._load_cached.cache_clear()

    def _load(self, name: str) -> Voice:
        return Voice(*self._catalog.files(name))

    def _voice(self, name: str) -> Any:
        if name == self._default_name:
            return self._default_voice
        with self._load_lock:
            return self._load_cached(name)

    def _voice_and_speed(self, request: Request) -> tuple[str, float]:
        """Checks a request, and returns the name of its voice and its speed."""
        options = SpeechOptions.parse(request.options)
        if request.upstream is None and request.input is not None:
            raise InputError("A Piper voice takes no input file. Give its text with --prompt.")
        if request.upstream is None and not (request.prompt or "").strip():
            raise InputError("There is no text to say. Give it with --prompt.")
        name = self._default_name if options.voice is None else options.voice
        return self._catalog.check(name), options.speed


def _normalized(text: str) -> str:
    """Normalizes text, or espeak would drop combining accents and pauses at no-break spaces."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _sentences(request: Request) -> Iterator[tuple[int, str]]:
    """Yields each sample's sentences, in the order in which they end."""
    if request.upstream is None:
        splitter = SentenceSplitter()
        for sentence in splitter.feed(request.prompt or "") + splitter.finish():
            yield from ((sample, sentence) for sample in range(request.n))
        return
    splitters: defaultdict[tuple[int, int], SentenceSplitter] = defaultdict(SentenceSplitter)
    for chunk in request.upstream:
        if isinstance(chunk, Text):
            splitter = splitters[chunk.stage, chunk.sample]
            sentences = splitter.feed(chunk.text)
            if chunk.finish_reason:
                sentences = sentences + splitter.finish()
            yield from ((chunk.sample, sentence) for sentence in sentences)
    for (_, sample), splitter in splitters.items():
        yield from ((sample, sentence) for sentence in splitter.finish())
