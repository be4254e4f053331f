"""Stages that make small clips and tones, for tests of what becomes of results."""

from pathlib import Path

import numpy as np
from PIL import Image

from omni_core.api import Audio, Notice, Stage, Text, Video
from support.runtime import eventually

ENTRY_POINTS = """
[omni.stages]
clips = support.clips:Clips
tones = support.clips:Tones
"""
NOTICE = Notice(code="rough", message="It is only a sketch.")


def tone(sample):
    return Audio(sample=sample, waveform=np.full((1, 8000), 0.1, np.float32), sample_rate=16000)


class Tones(Stage):
    takes, makes, options = (Text,), Audio, ()

    def __init__(self, setup):
        pass

    def check(self, request):
        pass

    def run(self, request, emit):
        emit(NOTICE)
        emit(tone(0))

    def close(self):
        pass


class Clips(Tones):
    """Each clip is followed by its sound. Seed 2 waits until two clips are in `out`, and fails."""

    makes = Video

    def run(self, request, emit):
        Path("ran").touch()
        for sample in range(request.n):
            if request.seed + sample == 2:
                eventually(lambda: len(list(Path("out").glob("video-*.mp4"))) == 2)
                raise ZeroDivisionError("it broke")
            emit(NOTICE)
            emit(Video(sample=sample, frames=[Image.new("RGB", (16, 16))] * 2, fps=4))
            emit(tone(sample))
