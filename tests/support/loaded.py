"""A pipeline as a rank loads it, without the stage around it."""

import numpy as np

from omni_core.api import Request
from omni_core.bench.diffusers_case import PROMPT, stock_output
from omni_core.config.settings import resolve
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import Mesh
from omni_core.stages.diffusion.model import LoadedModel

STILL = {"width": 64, "height": 32, "num_inference_steps": 2}
CLIP = STILL | {"num_frames": 5}


def load(folder, ranks=None, platform="cpu", **keys):
    settings = resolve({"platform": platform, "dtype": "float32", **keys})
    opened = open_platform(platform).platform
    return LoadedModel(str(folder), settings, opened, None, ranks or Mesh())


def ask(model, options, lora=None):
    """All of its pictures and sound, as one row."""
    with model.serving(Request(seed=0, options=options | ({"lora": lora} if lora else {}))):
        outputs = stock_output(model.pipeline, PROMPT, 3, **options)
    return np.concatenate([np.asarray(media, np.float32).ravel() for media in outputs])
