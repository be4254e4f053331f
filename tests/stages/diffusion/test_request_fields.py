"""The fields that a pipeline is said to take."""

import diffusers
from diffusers.pipelines import auto_pipeline

from omni_core.stages.diffusion.arguments import picture_inputs
from omni_core.stages.diffusion.request_fields import has_image_to_image, request_fields
from support import models


def test_image_to_image_is_offered_just_where_diffusers_builds_it():
    editors = auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING
    editable = {
        pipeline_class
        for name, pipeline_class in auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items()
        if name in editors
    }
    names = [name.replace("Img2Img", "") for name in dir(diffusers) if "Img2Img" in name]
    classes = {getattr(diffusers, name) for name in names if name in dir(diffusers)}
    classes |= set(auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values())
    wrong = [
        pipeline_class.__name__
        for pipeline_class in classes
        if has_image_to_image(pipeline_class) != (pipeline_class in editable)
        and not picture_inputs(pipeline_class)
        and "dummy" not in pipeline_class.__module__  # It needs a package that is not installed.
    ]
    assert not wrong


def test_a_picture_is_optional_for_a_pipeline_that_has_a_sibling_to_take_it():
    fields = request_fields(models.stable_diffusion_pipeline())
    assert (fields["prompt"], fields["image"]) == ("required", "optional")
    assert "num_frames" not in fields
