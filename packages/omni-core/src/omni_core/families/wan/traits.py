"""States how Wan's pipelines take video."""

from omni_core.internals.media_traits import MediaTraits, VideoArgument
from omni_core.internals.pipeline_traits import PipelineTraits

PIPELINE_TRAITS = {
    "WanPipeline": PipelineTraits(media=MediaTraits(siblings=["WanVideoToVideoPipeline"])),
    "WanAnimatePipeline": PipelineTraits(
        # The face is a crop, which the pipeline brings to the size of its motion encoder.
        media=MediaTraits(videos={"face_video": VideoArgument(role="timed")}, frame_step=1)
    ),
}
