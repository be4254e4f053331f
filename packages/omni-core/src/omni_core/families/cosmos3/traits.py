"""States what the signatures of Cosmos3's pipelines do not say about them."""

from omni_core.internals.pipeline_traits import PipelineTraits

PIPELINE_TRAITS = {"Cosmos3.*": PipelineTraits(ignores_input_for_one_frame=True)}
