"""Finds the pipeline that takes a request's input or mask, on the weights that are loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

from omni_core.api import Audio, Chunk, InputError, Request, Video
from omni_core.media.clips import is_clip
from omni_core.stages.diffusion import control
from omni_core.stages.diffusion.arguments import first_input, media_input, picture_inputs
from omni_core.stages.diffusion.modalities import sibling_classes
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.traits import first_frame_class, from_first_frame, on_same_weights
from omni_core.vae.geometry import geometry_of


class Siblings:
    """Siblings are the forms of a pipeline that take other inputs, built when first needed."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._scheduler = getattr(pipeline, "scheduler", None)
        self._built: dict[type | bool, Any] = {}
        """By its class, or for one that takes a picture, by whether it takes a mask."""

    def all(self) -> list[Any]:
        """Returns the pipeline, and the siblings that have been built."""
        return [self._pipeline, *self._built.values()]

    def for_request(self, request: Request, makes: type[Chunk]) -> Any:
        """Returns the pipeline itself, or the sibling that takes the request's input or mask."""
        pipeline = self._pipeline
        if control.takes_control_picture(pipeline):
            form = control.control_class(pipeline, request)
            if form is type(pipeline):
                return pipeline
            return self._sibling(form, partial(control.build_control_sibling, pipeline, form))
        if request.input is None or media_input(pipeline, request.input):
            return pipeline
        if media_class := _media_class(pipeline, request):
            return self._sibling(media_class, partial(_build_for_media, pipeline, media_class))
        if makes is Audio:
            raise _takes_no(pipeline, "input sound")
        if is_clip(first_input(request.input)):
            raise _takes_no(pipeline, "input video")
        return self._for_picture(makes, "mask_image" in request.options)

    def _for_picture(self, makes: type[Chunk], is_masked: bool) -> Any:
        pipeline = self._pipeline
        if _takes_picture(pipeline, is_masked):
            return pipeline
        refusal = _takes_no(pipeline, "mask" if is_masked else "input picture")
        if makes is Video and (is_masked or not first_frame_class(pipeline)):
            raise refusal
        sibling = self._sibling(is_masked, partial(build_sibling, pipeline, makes, is_masked))
        if sibling is None:
            raise refusal
        return sibling

    def _sibling(self, key: type | bool, build: Callable[[], Any]) -> Any:
        """Returns a sibling, which may be built while a request runs, or None if `build` does."""
        if key not in self._built and (sibling := build()) is not None:
            if self._scheduler is not None:  # A running request may have put its own in.
                sibling.scheduler = self._scheduler
            self._built.setdefault(key, sibling)
        return self._built.get(key)


def build_sibling(pipeline: Any, makes: type[Chunk], is_masked: bool) -> Any:
    """Returns the inpainting or picture-taking form of a pipeline, or None if it has none."""
    from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting

    auto_class = AutoPipelineForInpainting if is_masked else AutoPipelineForImage2Image
    try:
        return from_first_frame(pipeline) if makes is Video else auto_class.from_pipe(pipeline)
    except (ValueError, TypeError):
        return None


def _media_class(pipeline: Any, request: Request) -> type | None:
    """Returns the sibling that takes the input as a video or a sound, and most of the options."""
    candidates = sibling_classes(pipeline)
    if not candidates:
        return None
    takes_pictures = bool(picture_inputs(pipeline) or first_frame_class(pipeline))
    candidates = [form for form in candidates if media_input(form, request.input, takes_pictures)]
    return max(
        candidates,
        key=lambda form: len(parameters_of(form).keys() & request.options.keys()),
        default=None,
    )


def _build_for_media(pipeline: Any, sibling_class: type) -> Any:
    """Builds a sibling, and refuses one that would leave out or misread a part of the model."""
    sibling = on_same_weights(pipeline, sibling_class)
    parts = {name for name, part in pipeline.components.items() if part is not None}
    unused = sorted(parts - sibling.components.keys())
    if unused or geometry_of(sibling) != geometry_of(pipeline):
        raise InputError(
            f"This checkpoint takes no such input, since {sibling_class.__name__} cannot run its "
            f"`{unused[0] if unused else 'vae'}`. Leave the input out, or use another checkpoint."
        )
    return sibling


def _takes_picture(pipeline: Any, is_masked: bool) -> bool:
    if is_masked:
        return "mask_image" in parameters_of(pipeline)
    return bool(picture_inputs(pipeline))


def _takes_no(pipeline: Any, unwanted: str) -> InputError:
    return InputError(f"{type(pipeline).__name__} takes no {unwanted}. Leave it out.")
