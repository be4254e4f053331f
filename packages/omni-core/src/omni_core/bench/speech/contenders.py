"""Loads omni and faster-whisper alike, and measures one of them in a process of its own.

Nothing here imports torch at the top, since faster-whisper's process must run without it.
"""

import gc
import importlib
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from omni_core.bench.speech import faster_whisper_peer
from omni_core.bench.speech.narrator import TimedWord
from omni_core.bench.suite import Result
from omni_core.bench.worker import peak_memory, reset_peak_memory

# Both are told the language. faster-whisper would otherwise run its encoder once more to detect it.
_LANGUAGE = "en"


class SpeechSetup(NamedTuple):
    """A SpeechSetup is what all the contenders of one comparison have in common."""

    model: str
    precision: str
    """Either "float32" or "int8"."""
    beam_size: int
    platform: str
    threads: int


Transcribe = Callable[[Path], tuple[str, list[TimedWord]]]
"""Given a file, it returns the text, and the words if it times them."""
Contender = Callable[[SpeechSetup], Transcribe]


def omni(setup: SpeechSetup) -> Transcribe:
    """Loads omni with its defaults, which include the voice detector and word times."""
    import torch

    from omni_core.runtime.omni import Omni

    torch.set_num_threads(setup.threads)
    settings: dict[str, Any] = {"dtype": "float32"}
    if setup.precision == "int8":
        settings["quantization"] = "int8"
    engine = Omni(setup.model, platform=setup.platform, **settings)

    def transcribe(path: Path) -> tuple[str, list[TimedWord]]:
        (result,) = engine.generate(
            input=path, language=_LANGUAGE, beam_size=setup.beam_size, seed=0
        )
        return result.text or "", _words_of(result.segments)

    return transcribe


def faster_whisper(setup: SpeechSetup, batched: bool = False, **options: bool) -> Transcribe:
    """Loads faster-whisper, or its batched pipeline. All but `options` stay at its defaults."""
    from ctranslate2 import set_random_seed
    from faster_whisper import BatchedInferencePipeline

    set_random_seed(0)  # Its fallback to a higher temperature samples.
    model = faster_whisper_peer.load(setup.model, setup.precision, setup.threads)
    engine = BatchedInferencePipeline(model) if batched else model

    def transcribe(path: Path) -> tuple[str, list[TimedWord]]:
        lazy_segments, _ = engine.transcribe(
            str(path), language=_LANGUAGE, beam_size=setup.beam_size, **options
        )
        segments = list(lazy_segments)
        words = [
            TimedWord(word.word, float(word.start), float(word.end))
            for segment in segments
            for word in segment.words or ()
        ]
        return "".join(segment.text for segment in segments), words

    return transcribe


def _words_of(segments: Sequence[Any]) -> list[TimedWord]:
    return [
        TimedWord(word.text, word.start, word.end) for segment in segments for word in segment.words
    ]


@dataclass
class SpeechSession:
    """A SpeechSession holds one contender in a `Worker`. Each method is one of its commands."""

    contender: Contender
    setup: SpeechSetup
    recording: Path
    warm_up_recording: Path
    imports: Sequence[str] = ()
    """The modules to import before memory is counted, as `modules` lists them."""

    def start(self) -> None:
        """Loads the contender, and counts memory from just before that."""
        for name in self.imports:
            with suppress(ImportError):  # Some are made at run time, and have no file.
                importlib.import_module(name)
        gc.collect()
        self._baseline: int = psutil.Process().memory_info().rss
        reset_peak_memory()
        self._transcribe = self.contender(self.setup)

    def warm_up(self) -> None:
        """Transcribes a short recording, so that no timed run pays for being the first."""
        self._transcribe(self.warm_up_recording)

    def time(self) -> Result:
        """Returns the recording's "text" and "words", and the "seconds" from the file to them."""
        started = time.perf_counter()
        text, words = self._transcribe(self.recording)
        return {"seconds": time.perf_counter() - started, "text": text, "words": words}

    def memory(self) -> int:
        """Returns the most bytes that it has had resident, beyond its imports."""
        return peak_memory() - self._baseline

    def modules(self) -> list[str]:
        """Returns the names of the modules that it has imported."""
        return list(sys.modules)
