"""Tells the memory plan what a request's input means for its size, before any pipeline loads."""

from omni_core.api import Audio, Video
from omni_core.media.clips import is_clip, open_clip
from omni_core.media.images import read_image
from omni_core.planning.work import PipelineShapes
from omni_core.stages.diffusion.modalities import (
    output_kind,
    sibling_classes,
    video_arguments,
    video_input,
)


def expected_dimensions(shapes: PipelineShapes, request_input: object) -> dict[str, int]:
    """Returns the `width`, `height` and `num_frames` that an input gives the result, if any.

    This is for the plan that is made at loading. A request is planned again, with its exact size,
    when it is checked.
    """
    pipeline_class = shapes.pipeline_class
    if request_input is None or pipeline_class is None or output_kind(pipeline_class) is Audio:
        return {}
    first = request_input
    if isinstance(request_input, list | tuple) and request_input:
        first = request_input[0]
    if output_kind(pipeline_class) is Video:
        return _video_dimensions(shapes, pipeline_class, request_input) if is_clip(first) else {}
    if not shapes.follows_its_input or is_clip(first):
        return {}
    width, height = read_image(first).size
    return {"width": width, "height": height}


def _video_dimensions(
    shapes: PipelineShapes, pipeline_class: type, source: object
) -> dict[str, int]:
    for form in (pipeline_class, *sibling_classes(pipeline_class)):
        name = video_input(form)
        if name is None or video_arguments(form)[name].role != "aligned":
            continue
        clip = open_clip(source)
        width, height = clip.size
        usual = shapes.work({})
        dimensions = {"num_frames": clip.stated_frames}
        if width * height <= 2 * usual.width * usual.height:  # A larger one is scaled down.
            dimensions |= {"width": width, "height": height}
        return dimensions
    return {}
