"""A stand-in for a speech model that clones voices. It only plays its reference back."""

import json
import time
from pathlib import Path

import numpy as np

from omni_core.api import Audio, Chunk, Stage, Text
from omni_core.media.audio import read_audio

ENTRY_POINTS = "[omni.stages]\nclones = support.cloning:Clones\n"
RATE = 24000


class Clones(Stage):
    """Its prompt is a folder. It notes its options there, and ends once `go` is there too."""

    takes, makes = (Text,), Audio
    options = ("voice", "ref_audio", "ref_text", "instructions", "language", "pitch")

    def __init__(self, setup):
        pass

    def check(self, request):
        pass

    def run(self, request, emit):
        folder, options = Path(request.prompt), dict(request.options)
        reference = options.pop("ref_audio")
        assert isinstance(reference, bytes)
        (folder / "options").write_text(json.dumps(options))
        sound = np.concatenate(list(read_audio(reference, RATE)))[None]
        try:
            emit(Audio(sample=0, waveform=sound, sample_rate=RATE))
            while not (folder / "go").exists():
                time.sleep(0.01)
                emit(Chunk())
            emit(Audio(sample=0, waveform=sound, sample_rate=RATE))
        finally:
            (folder / "ended").touch()

    def close(self):
        pass
