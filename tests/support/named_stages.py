"""Stand-ins for each kind of model, whose output tells which stage made it."""

import numpy as np
from PIL import Image

from omni_core.api import Actions, Audio, Picture, Stage, Text, Video

ENTRY_POINTS = """
[omni.stages]
writes = support.named_stages:Writes
hears = support.named_stages:Hears
speaks = support.named_stages:Speaks
draws = support.named_stages:Draws
films = support.named_stages:Films
acts = support.named_stages:Acts
"""


class Writes(Stage):
    takes, makes = (Text,), Text

    def __init__(self, setup):
        self.id = setup.stage_id

    def check(self, request):
        pass

    def run(self, request, emit):
        said = request.prompt or request.options["messages"][-1]["content"]
        emit(Text(sample=0, text=f"{self.id} read {said}", finish_reason="stop"))

    def close(self):
        pass


class Hears(Writes):
    takes = (Audio,)

    def run(self, request, emit):
        emit(Text(sample=0, text=f"what {self.id} heard", finish_reason="stop"))


class Speaks(Writes):
    """Its sound has 100 samples for each unit of its id."""

    makes = Audio

    def effective(self):
        return {"voice": f"voice-{self.id}"}

    def run(self, request, emit):
        waveform = np.zeros((1, 100 * self.id), np.float32)
        emit(Audio(sample=0, waveform=waveform, sample_rate=24000))


class Draws(Writes):
    """Its picture is 16 pixels wide for each unit of its id."""

    makes = Picture

    def picture(self):
        return Image.new("RGB", (16 * self.id, 16))

    def run(self, request, emit):
        emit(Picture(sample=0, image=self.picture()))


class Films(Draws):
    makes = Video

    def run(self, request, emit):
        emit(Video(sample=0, frames=[self.picture()] * 2, fps=8))


class Acts(Writes):
    takes, makes = (Text, Picture), Actions

    def run(self, request, emit):
        emit(Actions(sample=0, values=np.full((1, 1), self.id, np.float32)))
