"""Stand-ins for the playground's tests. None is a model: each does what its request says."""

import json
import time
from contextlib import contextmanager

import numpy as np
from PIL import Image

from omni_core.api import Audio, Chunk, Embedding, Picture, Progress, Text, Video
from support import live_stages
from support.live_stages import StandIn, StandInWriter, tone
from support.server import serving

ENTRY_POINTS = f"""{live_stages.ENTRY_POINTS}
reasoner = support.page_stages:StandInReasoner
looker = support.page_stages:StandInLooker
reader = support.page_stages:StandInReader
painter = support.page_stages:StandInPainter
camera = support.page_stages:StandInCamera
embedder = support.page_stages:StandInEmbedder
"""
CONTEXT = 40
"""The words that fit in the reasoner's context."""


@contextmanager
def serving_stand_ins(folder, *kinds, port=0, flags=()):
    """Serves each stand-in as a model called KIND-model. The jobs are kept in `folder`."""
    files = []
    for kind in kinds:
        extras = {"folder": str(folder), "context": CONTEXT}
        stage = {"stage_id": 0, "kind": kind, "engine_extras": extras}
        files.append(folder / f"{kind}-model.yaml")
        files[-1].write_text(json.dumps({"stages": [stage]}))
    names = [f"--served-model-name={file.stem}" for file in files]
    flags = [*flags, "--port", port, "--job-dir", folder / "jobs", *names]
    with serving(*files, *flags, entry_points=ENTRY_POINTS) as server:
        server.port = server.url.rpartition(":")[2]
        yield server


def noise(seed, side=64):
    """A picture that does not compress, in a colour of its own."""
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 192, 3) + random.integers(0, 64, (side, side, 3))
    return Image.fromarray(pixels.astype(np.uint8))


class StandInReasoner(StandInWriter):
    """Says "Heard: " and the prompt. It reasons first about a question, and "wait" never ends.

    A token is a word, and its answer ends where the context does.
    """

    kind, options = "reasoner", ("messages",)

    def count(self, request):
        return super().count(request) + len((request.prompt or "").split())

    def run(self, request, emit):
        messages = request.options.get("messages", [])
        prompt = request.prompt or messages[-1]["content"]
        if prompt.endswith("?"):
            emit(Text(sample=0, text="", reasoning=f"Thinking about {prompt}"))
        words = ["Heard:", *prompt.split()]
        said = words[: CONTEXT - self.count(request)]
        emit(Text(sample=0, text=" ".join(said), tokens=(0,) * len(said)))
        while prompt == "wait":
            time.sleep(0.05)
            emit(Chunk())
        reason = "stop" if said == words else "length"
        emit(Text(sample=0, text="", finish_reason=reason, prompt_tokens=self.count(request)))


class StandInLooker(StandIn):
    """Lists the widths of the pictures in the whole chat."""

    takes, options = (Text, Picture), ("messages",)

    def run(self, request, emit):
        contents = [message["content"] for message in request.options.get("messages", ())]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        widths = [part["image_url"]["url"].width for part in parts if "image_url" in part]
        emit(Text(sample=0, text=f"I see {widths}", finish_reason="stop"))


class StandInReader(StandIn):
    makes, options = Audio, ("voice", "speed")

    def run(self, request, emit):
        emit(tone())


class StandInPainter(StandIn):
    makes, options = Picture, ("width", "height")

    def run(self, request, emit):
        for sample in range(request.n):
            side = request.options.get("width", 64)
            emit(Picture(sample=sample, image=noise(request.seed + sample, side)))


class StandInCamera(StandIn):
    """It stops halfway while its folder has `hold-camera`."""

    kind, makes, options = "camera", Video, ()

    def run(self, request, emit):
        emit(Progress(step=1, total=2))
        self.hold(emit)
        if request.prompt == "fail":
            raise ZeroDivisionError("the camera broke")
        emit(Video(sample=0, frames=[noise(request.seed)] * 2, fps=8))


class StandInEmbedder(StandIn):
    makes, options = Embedding, ()

    def run(self, request, emit):
        emit(Embedding(sample=0, vector=np.ones(2, np.float32)))
