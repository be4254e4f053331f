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
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.plugin.errors import unknown
from omni_core.stages.speech.sentences import Sentences
from omni_core.stages.speech.voices import HUB_VOICES, Catalog, Voice, require_piper

MAX_VOICES = 4
MIN_SPEED, MAX_SPEED = 0.25, 4.0


class SpeechStage(Stage):
    takes = (Text,)
    makes = Audio
    streams_input = True
    options = ("voice", "speed")

    def __init__(self, setup: StageSetup) -> None:
        config, cores = StageConfig.from_spec(setup), setup.cores
        require_piper()
        self._cores, self._catalog = cores, Catalog(config.model or HUB_VOICES, config.settings)
        # A request spends most of its time here waiting for text.
        self.concurrency = config.values.get("max_num_seqs") or 16
        self._default = self._catalog.check(config.values.get("voice") or self._catalog.default)
        self._loading = threading.Lock()
        self._other = lru_cache(MAX_VOICES - 1)(self._load)
        self._own: Any = self._load(self._default)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        catalog = Catalog(config.model or HUB_VOICES, config.settings)
        catalog.check_exists(config.values.get("voice") or catalog.default)

    def check(self, request: Request) -> None:
        self._choices(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        name, speed = self._choices(request)
        voice = self._voice(name)
        generators = [torch.Generator().manual_seed(request.seed + i) for i in range(request.n)]
        silent = set(range(request.n))

        def send(sample: int, sound: Any) -> None:
            silent.discard(sample)
            emit(Audio(sample=sample, waveform=sound[None], sample_rate=voice.sample_rate))

        for sample, sentence in _sentences(request):
            parts = []
            for ids in voice.phrases(_normalized(sentence), speed):
                emit(Chunk())
                with self._cores.turn():
                    parts.append(voice.say(ids, speed, generators[sample]))
            if parts:
                send(sample, np.concatenate(parts))
            else:
                emit(Chunk())
        for sample in sorted(silent):  # Its reader still gets a sound, of no length.
            send(sample, np.zeros(0, np.float32))

    def effective(self) -> Mapping[str, Any]:
        session = self._own.session
        return {
            "voice": self._default,
            "voices": self._catalog.at_hand(),
            "dtype": {"tensor(float)": "float32"}.get(session.get_outputs()[0].type),
            "device": session.get_providers()[0].removesuffix("ExecutionProvider").lower(),
            "threads": session.get_session_options().intra_op_num_threads,
            "max_num_seqs": self.concurrency,
        }

    def close(self) -> None:
        self._own = None
        self._other.cache_clear()

    def _load(self, name: str) -> Voice:
        return Voice(*self._catalog.files(name))

    def _voice(self, name: str) -> Any:
        if name == self._default:
            return self._own
        with self._loading:
            return self._other(name)

    def _choices(self, request: Request) -> tuple[str, float]:
        for name in request.options.keys() - set(self.options):
            raise unknown("option for speech:", name, self.options)
        if request.upstream is None and request.input is not None:
            raise InputError("A Piper voice takes no input file. Give its text with --prompt.")
        if request.upstream is None and not (request.prompt or "").strip():
            raise InputError("There is no text to say. Give it with --prompt.")
        voice, speed = request.options.get("voice"), request.options.get("speed")
        speed = 1.0 if speed is None else speed
        if speed is True or not (
            isinstance(speed, int | float) and MIN_SPEED <= speed <= MAX_SPEED
        ):
            raise InputError(f"`speed` must be from {MIN_SPEED} to {MAX_SPEED}, not {speed!r}.")
        return self._catalog.check(self._default if voice is None else voice), speed


def _normalized(text: str) -> str:
    """espeak would drop a combining accent, and the pause before a no-break space."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _sentences(request: Request) -> Iterator[tuple[int, str]]:
    """Each sample's sentences, in the order in which they end."""
    if request.upstream is None:
        splitter = Sentences()
        for sentence in splitter.feed(request.prompt or "") + splitter.finish():
            yield from ((sample, sentence) for sample in range(request.n))
        return
    splitters: defaultdict[tuple[int, int], Sentences] = defaultdict(Sentences)
    for chunk in request.upstream:
        if isinstance(chunk, Text):
            splitter = splitters[chunk.stage, chunk.sample]
            found = splitter.feed(chunk.text) + (splitter.finish() if chunk.finish_reason else [])
            yield from ((chunk.sample, sentence) for sentence in found)
    for (_, sample), splitter in splitters.items():
        yield from ((sample, sentence) for sentence in splitter.finish())
