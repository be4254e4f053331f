"""Stand-ins for a model that makes video with sound, and for one that declares its options."""

import time
from pathlib import Path

import numpy as np
from PIL import Image

from omni_core.api import Audio, Notice, Picture, Progress, Stage, Text, Video
from omni_core.options.http import Counts, ServerLength, ServerRange, Upload
from omni_core.options.model import Options, option

ENTRY_POINTS = """[omni.stages]
film = support.film:StandInFilm
poster = support.film:StandInPoster
"""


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
        frames = [request.input or Image.fromarray(frame) for frame in noise]
        if self.model:
            emit(Notice(code="made_by", message=self.model))
        emit(Video(sample=0, frames=frames, fps=8))
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(20000, dtype=np.float32) / 20000)
        emit(Audio(sample=0, waveform=tone[None], sample_rate=20000))  # Not one of AAC's rates.

    def close(self):
        pass


class PosterOptions(Options):
    backdrop: object = option("The picture to draw on", Upload("image"))
    frame_colour: str = option("The colour of the corner", default="white")
    coats: int = option("How many coats to paint", Counts("steps"), default=1, ge=1, le=99)
    stencil: str | Path | None = option("The file of a stencil")
    dabs: list[float] | None = option("How hard each dab is", Counts("schedule"), ServerRange(0, 1))
    slogans: list[str] | None = option("The words on it", ServerLength(3))
    # The server holds these to its usual rules, though their author has marked none.
    num_inference_steps: int | None = option("How many passes to make")
    num_frames: int | None = option("How many copies to print")
    mask_image: str | None = option("Where to paint")
    ref_audio: str | None = option("What to listen to meanwhile")


class StandInPoster(Stage):
    """Paints the corner of its backdrop."""

    takes = (Text,)
    makes = Picture
    options_model = PosterOptions

    def __init__(self, setup):
        pass

    def check(self, request):
        PosterOptions.parse(request.options)

    def run(self, request, emit):
        options = PosterOptions.parse(request.options)
        image = options.backdrop.convert("RGB")
        image.paste(options.frame_colour, (0, 0, 1, 1))
        emit(Picture(sample=0, image=image))

    def close(self):
        pass
