"""States what the signatures of Helios's pipelines do not say about them."""

from omni_core.families.helios.chunks import CHUNK_FRAMES, DEFAULT_FRAMES, call_in_chunks
from omni_core.internals.media_traits import MediaTraits, VideoArgument
from omni_core.internals.pipeline_traits import PipelineTraits

PIPELINE_TRAITS = {
    "Helios(Pyramid)?Pipeline": PipelineTraits(
        default_options=lambda config, options: {"num_frames": DEFAULT_FRAMES},
        call=call_in_chunks,
        chunk_frames=CHUNK_FRAMES,
        # The history adds 28% to a chunk's tokens. Each token also has a modulation of its own, in
        # float32, which takes 1.5 times what the rest of a block does.
        activation_factor=3.2,
        media=MediaTraits(videos={"video": VideoArgument(role="context")}),
    ),
    # Its smallest level has a quarter of each side, which must still be whole tokens of 16 pixels.
    "HeliosPyramidPipeline": PipelineTraits(side_multiple=64),
}
