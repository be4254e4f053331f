"""Finds the pipeline that takes a request's picture or mask, on the weights that are loaded."""

from typing import Any

from omni_core.api import Audio, Chunk, InputError, Request, Video
from omni_core.stages.diffusion.arguments import picture_inputs
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.traits import first_frame_class, from_first_frame


class Siblings:
    """A pipeline's image-to-image and inpainting forms, each built when it is first needed."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._built: dict[bool, Any] = {}

    def for_request(self, request: Request, makes: type[Chunk], may_build: bool = True) -> Any:
        """The pipeline itself or a sibling. None if that sibling would have to be built."""
        pipeline, is_masked = self._pipeline, "mask_image" in request.options
        fits = "mask_image" in parameters_of(pipeline) if is_masked else picture_inputs(pipeline)
        if request.input is None or fits:
            return pipeline
        what = "mask" if is_masked else "input picture"
        lacking = InputError(f"{type(pipeline).__name__} takes no {what}. Leave it out.")
        if makes is Audio:
            raise lacking
        if makes is Video and (is_masked or not first_frame_class(pipeline)):
            raise lacking
        if may_build and is_masked not in self._built:
            if (sibling := build_sibling(pipeline, makes, is_masked)) is None:
                raise lacking
            self._built[is_masked] = sibling
        return self._built.get(is_masked)


def build_sibling(pipeline: Any, makes: type[Chunk], is_masked: bool) -> Any:
    """The inpainting or picture-taking form of a pipeline, or None if it has none."""
    from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting

    kind = AutoPipelineForInpainting if is_masked else AutoPipelineForImage2Image
    try:
        return from_first_frame(pipeline) if makes is Video else kind.from_pipe(pipeline)
    except (ValueError, TypeError):
        return None
