"""Says which of a request's common fields a pipeline takes, so that a form can offer only those."""

import re
from typing import Any, Literal

from omni_core.api import Picture, Video
from omni_core.stages.diffusion.arguments import picture_inputs
from omni_core.stages.diffusion.modalities import output_kind
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.traits import first_frame_class, ignored_options

Need = Literal["optional", "required"]

_PLAIN_ARGUMENTS = ("num_inference_steps", "guidance_scale", "strength", "class_labels")
_SOME_GUIDANCE = {"guidance_scale": 2}
_UNMAPPED_SIBLINGS = {
    "AltDiffusionImg2ImgPipeline",
    "AmusedImg2ImgPipeline",
    "ChromaImg2ImgPipeline",
    "KandinskyImg2ImgPipeline",
    "KandinskyV22Img2ImgPipeline",
    "KandinskyV22ControlnetImg2ImgPipeline",
    "SanaSprintImg2ImgPipeline",
    "ShapEImg2ImgPipeline",
    "StableUnCLIPImg2ImgPipeline",
}
"""diffusers has these classes, but `AutoPipelineForImage2Image` does not build them."""


def request_fields(pipeline: Any) -> dict[str, Need]:
    """Returns the common fields that a pipeline takes. Its input picture is called `image`."""
    parameters = parameters_of(pipeline)

    def need_of(name: str) -> Need:
        return "required" if parameters[name].default is parameters[name].empty else "optional"

    fields = {name: need_of(name) for name in _PLAIN_ARGUMENTS if name in parameters}
    if ignored_options(pipeline, _SOME_GUIDANCE):
        fields.pop("guidance_scale", None)
    if "prompt" in parameters:
        fields["prompt"] = "required"
    if "width" in parameters:
        fields["size"] = "optional"
    kind = output_kind(pipeline)
    if kind is Video:
        fields["num_frames"] = "optional"
    if kind is Picture:
        fields["partial_images"] = "optional"
    if inputs := picture_inputs(pipeline):
        fields["image"] = need_of(inputs[0])
    elif kind is Video and first_frame_class(pipeline):
        fields["image"] = "optional"
    elif kind is Picture and has_image_to_image(type(pipeline)):
        fields["image"] = fields["strength"] = "optional"
    return fields


def has_image_to_image(pipeline_class: type) -> bool:
    """Returns whether diffusers can build an image-to-image form of a text-to-image pipeline.

    It goes by diffusers' names, since its own table imports every pipeline, and so slows the start.
    """
    import diffusers

    sibling = re.sub(r"(Combined)?Pipeline$", r"Img2Img\g<0>", pipeline_class.__name__)
    return "Img2Img" in sibling and sibling in set(dir(diffusers)) - _UNMAPPED_SIBLINGS
