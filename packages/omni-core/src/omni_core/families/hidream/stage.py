"""HiDream-I1 as a diffusion stage."""

import math
from typing import Any

from omni_core.api import InputError, Request, StageSetup
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.families.hidream.checkpoint import open_checkpoint
from omni_core.stages.diffusion.arguments import PipelineCall
from omni_core.stages.diffusion.stage import DiffusionStage


class HiDreamStage(DiffusionStage):
    """A HiDreamStage runs HiDream-I1, with a fourth text encoder from another repository."""

    def __init__(self, setup: StageSetup) -> None:
        self.check_model(setup)  # So that a gated or unfit Llama is found before any download.
        super().__init__(setup, open_checkpoint(StageConfig.from_spec(setup), weights=True))

    @classmethod
    def inspect_checkpoint(cls, config: StageConfig) -> tuple[Checkpoint, Settings]:
        return open_checkpoint(config, weights=False), config.settings

    def _prepare(self, request: Request) -> PipelineCall:
        _check_size(self.pipeline, request)
        call = super()._prepare(request)
        scheduler = call.scheduler or self._scheduler
        if "sigmas" in call.arguments and type(scheduler).__name__ == "UniPCMultistepScheduler":
            raise InputError(
                "HiDream-I1 ignores `sigmas` with UniPC. Leave them out, or set `scheduler` to "
                "flow-euler."
            )
        return call


def _check_size(pipeline: Any, request: Request) -> None:
    """Refuses a size that the pipeline would change, as it brings every size to one area."""
    side = pipeline.default_sample_size * pipeline.vae_scale_factor
    step = 2 * pipeline.vae_scale_factor

    def rescaled(width: int, height: int) -> tuple[int, int]:
        scale = math.sqrt(side**2 / (width * height))
        return max(int(width * scale // step), 1) * step, max(int(height * scale // step), 1) * step

    options: Any = request.options
    asked = options.get("width", side), options.get("height", side)
    nearest = rescaled(*asked)
    if nearest == asked:
        return
    if rescaled(*nearest) != nearest:  # Rounding down left room for another step.
        nearest = rescaled(*nearest)
    raise InputError(
        f"HiDream-I1 cannot make {asked[0]}x{asked[1]}: its pictures have about the area of "
        f"{side}x{side}. For that shape, ask for {nearest[0]}x{nearest[1]}."
    )
