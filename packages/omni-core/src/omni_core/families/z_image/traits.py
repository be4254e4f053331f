"""States what the signatures of Z-Image's pipelines do not say about them."""

from omni_core.internals.pipeline_traits import PipelineTraits

PIPELINE_TRAITS = {
    "ZImage.*": PipelineTraits(guidance_off_scale=0),
    "ZImage(Img2Img|Inpaint)Pipeline": PipelineTraits(needs_resized_input=True),
}
