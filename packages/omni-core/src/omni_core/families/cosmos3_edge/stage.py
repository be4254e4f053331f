"""Cosmos3 Edge as a diffusion stage: its schedule, and the modes that it does not have."""

from collections.abc import Callable

from omni_core.api import Chunk, InputError, Request, StageSetup
from omni_core.families.cosmos3.stage import Cosmos3Stage
from omni_core.media.video import is_video
from omni_core.stages.diffusion.schedulers import with_flow_shift
from omni_core.stages.diffusion.traits import without_karras

_FLOW_SHIFT = 3.0
# These include vLLM-Omni's spellings, so that its clients are told why.
_SOUND_OPTIONS = ("enable_sound", "generate_sound", "sound_gen")
_TRANSFER_HINTS = ("edge", "blur", "depth", "seg", "wsm")
_VIDEO_OPTIONS = ("video", "references", "condition_frame_indexes_vision", "condition_video_keep")


class Cosmos3EdgeStage(Cosmos3Stage):
    """A Cosmos3EdgeStage makes a silent video or a picture, from text or from a picture."""

    def __init__(self, setup: StageSetup) -> None:
        super().__init__(setup)
        # The published scheduler has Karras sigmas, which would replace the makers' schedule.
        if self.pipeline.scheduler.config.get("use_karras_sigmas"):
            scheduler = with_flow_shift(without_karras(self.pipeline.scheduler), _FLOW_SHIFT)
            self._scheduler = self.pipeline.scheduler = scheduler

    def check(self, request: Request) -> None:
        _refuse_other_modes(request)
        super().check(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        _refuse_other_modes(request)
        super().run(request, emit)


def _refuse_other_modes(request: Request) -> None:
    given = [name for name, value in request.options.items() if value is not False]
    for name in given:
        if name in _SOUND_OPTIONS:
            raise InputError(
                f"Cosmos3 Edge makes no sound. Leave `{name}` out, or use the recipe cosmos3."
            )
        if name in _TRANSFER_HINTS:
            raise InputError(
                f"omni does not run transfer on Cosmos3 Edge, so it takes no `{name}` hint. Leave "
                "it out."
            )
        if name in _VIDEO_OPTIONS:
            raise _no_video_input(f"Leave `{name}` out")
    inputs = request.input if isinstance(request.input, list | tuple) else [request.input]
    if any(map(is_video, inputs)):
        raise _no_video_input("Give a picture, such as its last frame")


def _no_video_input(remedy: str) -> InputError:
    return InputError(f"omni does not run Cosmos3 Edge on video input. {remedy}.")
