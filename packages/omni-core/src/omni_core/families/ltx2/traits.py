"""States how LTX-2's pipelines take video, which is as lists of their own condition objects."""

from typing import Any

from omni_core.families.ltx2 import ltx_video
from omni_core.internals.media_traits import MediaTraits, VideoArgument
from omni_core.internals.pipeline_traits import PipelineTraits


def _conditions(frames: list[Any]) -> list[Any]:
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    return [LTX2VideoCondition(frames)]


def _reference_conditions(frames: list[Any]) -> list[Any]:
    from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

    return [LTX2ReferenceCondition(frames)]


_VIDEOS = {
    "conditions": VideoArgument(role="opening", pack=_conditions),
    "reference_conditions": VideoArgument(pack=_reference_conditions),
}

PIPELINE_TRAITS = {
    **{pattern: PipelineTraits(media=media) for pattern, media in ltx_video.MEDIA_TRAITS.items()},
    "LTX2(ImageToVideo)?Pipeline": PipelineTraits(
        media=MediaTraits(siblings=["LTX2ConditionPipeline"])
    ),
    "LTX2(Condition|InContext|DFR)Pipeline": PipelineTraits(media=MediaTraits(videos=_VIDEOS)),
    "LTX2LatentUpsamplePipeline": PipelineTraits(
        media=MediaTraits(enlargement=lambda arguments: 2)
    ),
}
