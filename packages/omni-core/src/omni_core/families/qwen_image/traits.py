"""How Qwen-Image's pipelines behave, where their signatures do not show it."""

import sys
from collections.abc import Mapping
from typing import Any

from omni_core.internals.pipeline_traits import PipelineTraits


def _megapixel_of_input(pipeline: Any, values: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the size that the inpainting editor makes, whatever size it is given."""
    image = values["image"]
    ratio = values["width"] / values["height"] if image is None else image.width / image.height
    module = sys.modules[pipeline.__call__.__module__]
    width, height, _ = module.calculate_dimensions(1024 * 1024, ratio)
    return width, height


PIPELINE_TRAITS = {
    "QwenImageEdit.*": PipelineTraits(needed_extras=lambda index: {"torchvision": "vision"}),
    "QwenImageEditInpaintPipeline": PipelineTraits(made_size=_megapixel_of_input),
    "QwenImageEditPlus.*": PipelineTraits(combines_pictures=True),
    "QwenImage21.*": PipelineTraits(
        side_multiple=32, combines_pictures=True, reads_transparency=True
    ),
    "QwenImageLayered.*": PipelineTraits(reads_transparency=True),
}
