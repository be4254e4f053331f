"""A text stage with no runtime around it."""

from omni_core.api import Request, Text
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.stages.cores import Cores
from omni_core.stages.text.stage import TextStage

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class StopError(Exception):
    pass


def text_stage(model, platform="cpu", **values):
    config = StageConfig(kind="text", model=str(model), values={"dtype": "float32", **values})
    return TextStage(config, open_platform(platform), Cores())


def pieces(stage, prompt, seed=0, n=1, **options):
    chunks = []
    stage.run(Request(prompt=prompt, seed=seed, n=n, options=options), chunks.append)
    return [chunk for chunk in chunks if isinstance(chunk, Text)]


def answer(stage, prompt, **options):
    chunks = pieces(stage, prompt, **options)
    return [token for c in chunks for token in c.tokens], "".join(c.text for c in chunks)
