"""Times Wan on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.wan.seeded import image_to_video, text_to_video, two_transformers
from omni_core.testing.seeded import picture, save_pipeline

_REQUEST = {"width": 128, "height": 128, "num_frames": 9, "num_inference_steps": 8}
_FROM_PICTURE = _REQUEST | {"input": picture()}

CASES = (
    diffusers_case(
        "Wan 2.1, text to video", partial(save_pipeline, text_to_video, size=4), _REQUEST
    ),
    diffusers_case(
        "Wan 2.1, image to video", partial(save_pipeline, image_to_video, size=4), _FROM_PICTURE
    ),
    diffusers_case(
        "Wan 2.2, two transformers", partial(save_pipeline, two_transformers, size=4), _REQUEST
    ),
)
SUITE = family_suite(f"{__name__}:CASES")
