"""How Flux's pipelines behave, where their signatures do not show it."""

from omni_core.internals.pipeline_traits import PipelineTraits

PIPELINE_TRAITS = {"Flux2.*ModularPipeline": PipelineTraits(combines_pictures=True)}
