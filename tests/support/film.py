"""A stand-in for a model that makes video with sound. Its prompt tells it what to do."""

import time
from pathlib import Path

import numpy as np
from PIL import Image

from omni_core.api import Audio, Notice, Progress, Stage, Text, Video

ENTRY_POINTS = "[omni.stages]\nfilm = support.film:StandInFilm\n"


class StandInFilm(Stage):
    """Shows its input, or seeded noise, with a tone. `wait FILE` stays at step 1 of 4 until that
    file exists, and `raise` fails. If it has a model, a notice names it."""

    takes, makes = (Text,), Video

    def __init__(self, setup):
        self.model = setup.model

    def check(self, request):
        pass

    def run(self, request, emit):
        action, _, gate = request.prompt.strip().partition(" ")
        if action == "raise":
            raise ZeroDivisionError("it broke")
        while action == "wait" and not Path(gate).exists():
            emit(Progress(step=1, total=4))
            time.sleep(0.01)
        side, random = request.options.get("width", 32), np.random.default_rng(request.seed)
        noise = random.integers(0, 256, (request.options.get("num_frames", 8), side, side, 3), "u1")
        frames = [request.input or Image.fromarray(own) for own in noise]
        if self.model:
            emit(Notice(code="made_by", message=self.model))
        emit(Video(sample=0, frames=frames, fps=8))
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(20000, dtype=np.float32) / 20000)
        emit(Audio(sample=0, waveform=tone[None], sample_rate=20000))  # Not one of AAC's rates.

    def close(self):
        pass
