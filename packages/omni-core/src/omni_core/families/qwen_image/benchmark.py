"""Times Qwen-Image on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.qwen_image.seeded import editing, generation
from omni_core.testing.seeded import picture, save_pipeline

_REQUEST = {"width": 256, "height": 256, "num_inference_steps": 8, "negative_prompt": " "}
# Fewer steps, since an input picture is always brought to a million pixels.
_EDIT = _REQUEST | {"num_inference_steps": 2, "input": picture()}

CASES = (
    diffusers_case("Qwen-Image", partial(save_pipeline, generation, size=8), _REQUEST),
    diffusers_case("Qwen-Image, editing", partial(save_pipeline, editing, size=2), _EDIT),
)
SUITE = family_suite(f"{__name__}:CASES")
