"""States how the pipelines of LTX-Video, the generation before LTX-2, take video."""

from typing import Any

from PIL import Image

from omni_core.api import InputError
from omni_core.internals.media_traits import MediaTraits, VideoArgument


def _ltx_conditions(frames: list[Image.Image]) -> list[Any]:
    from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition

    return [LTXVideoCondition(video=frames)]


def _check_ltx_schedule(pipeline: Any, arguments: dict[str, Any]) -> None:
    if pipeline.scheduler.config.get("use_dynamic_shifting"):
        raise InputError(
            "This checkpoint's schedule follows the size, which LTXConditionPipeline cannot run. "
            "To start from a video, use LTX-Video 0.9.5 or later."
        )


def _seed_from_generator(pipeline: Any, arguments: dict[str, Any]) -> None:
    """Its own `seed` would give every request the same noise."""
    arguments["seed"] = None


MEDIA_TRAITS = {
    "LTX(ImageToVideo)?Pipeline": MediaTraits(siblings=["LTXConditionPipeline"]),
    "LTXConditionPipeline": MediaTraits(
        videos={
            "video": VideoArgument(role="opening", pack=lambda frames: [frames]),
            "conditions": VideoArgument(role="opening", pack=_ltx_conditions),
        },
        prepare=_check_ltx_schedule,
    ),
    "LTXI2VLongMultiPromptPipeline": MediaTraits(prepare=_seed_from_generator),
    "LTXLatentUpsamplePipeline": MediaTraits(enlargement=lambda arguments: 2),
}
