"""States what the signatures of Qwen-Image's pipelines do not say about them."""

from omni_core.internals.pipeline_traits import PipelineTraits

PIPELINE_TRAITS = {
    "QwenImageEdit.*": PipelineTraits(needed_extras=lambda index: {"torchvision": "vision"}),
}
