"""States what the signatures of Cosmos3's pipelines do not say about them."""

from collections.abc import Mapping
from typing import Any

from omni_core.internals.media_traits import MediaTraits, VideoArgument
from omni_core.internals.pipeline_traits import PipelineTraits


def _guardrail_extra(index: Mapping[str, Any]) -> dict[str, str]:
    """diffusers makes the guardrail itself, unless the checkpoint has one or turns it off."""
    has_checker = index.get("safety_checker") not in (None, [None, None])
    if has_checker or not index.get("enable_safety_checker", True):
        return {}
    return {"cosmos_guardrail": "cosmos"}


PIPELINE_TRAITS = {
    "Cosmos.*": PipelineTraits(needed_extras=_guardrail_extra),
    "Cosmos2?VideoToWorldPipeline": PipelineTraits(
        media=MediaTraits(videos={"video": VideoArgument(role="opening")})
    ),
    "Cosmos(2_5_Predict|3).*": PipelineTraits(
        media=MediaTraits(videos={"video": VideoArgument(role="context")})
    ),
    "Cosmos2_5_TransferPipeline": PipelineTraits(media=MediaTraits(frame_step=1)),
    "Cosmos3.*": PipelineTraits(ignores_input_for_one_frame=True),
    "Cosmos3OmniDiffusersPipeline": PipelineTraits(loads_as="Cosmos3OmniPipeline"),
}
