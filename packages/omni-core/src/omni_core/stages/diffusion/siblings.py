"""Finds the pipeline that takes a request's picture or mask, on the weights that are loaded."""

from typing import Any

from omni_core.api import Audio, Chunk, InputError, Request, Video
from omni_core.stages.diffusion.arguments import picture_inputs
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.traits import first_frame_class, from_first_frame


class Siblings:
    """Siblings are a pipeline's image-to-image and inpainting forms, built when first needed."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._built: dict[bool, Any] = {}
        """The siblings so far, by whether they take a mask."""

    def for_request(self, request: Request, makes: type[Chunk], may_build: bool = True) -> Any:
        """Returns the pipeline itself, or the sibling that takes the request's picture or mask.

        Without `may_build`, it returns None for a sibling that has not been built yet.
        """
        pipeline = self._pipeline
        is_masked = "mask_image" in request.options
        if request.input is None or _takes_input(pipeline, is_masked):
            return pipeline
        if makes is Audio or (makes is Video and (is_masked or not first_frame_class(pipeline))):
            raise _no_sibling(pipeline, is_masked)
        if may_build and is_masked not in self._built:
            sibling = build_sibling(pipeline, makes, is_masked)
            if sibling is None:
                raise _no_sibling(pipeline, is_masked)
            self._built[is_masked] = sibling
        return self._built.get(is_masked)


def build_sibling(pipeline: Any, makes: type[Chunk], is_masked: bool) -> Any:
    """Returns the inpainting or picture-taking form of a pipeline, or None if it has none."""
    from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting

    auto_class = AutoPipelineForInpainting if is_masked else AutoPipelineForImage2Image
    try:
        return from_first_frame(pipeline) if makes is Video else auto_class.from_pipe(pipeline)
    except (ValueError, TypeError):
        return None


def _takes_input(pipeline: Any, is_masked: bool) -> bool:
    if is_masked:
        return "mask_image" in parameters_of(pipeline)
    return bool(picture_inputs(pipeline))


def _no_sibling(pipeline: Any, is_masked: bool) -> InputError:
    unwanted = "mask" if is_masked else "input picture"
    return InputError(f"{type(pipeline).__name__} takes no {unwanted}. Leave it out.")
