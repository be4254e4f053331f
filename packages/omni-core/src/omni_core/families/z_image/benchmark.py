"""Times Z-Image on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.z_image.seeded import generation
from omni_core.testing.seeded import save_pipeline

_REQUEST = {"width": 256, "height": 256, "num_inference_steps": 8, "guidance_scale": 0}

CASES = (diffusers_case("Z-Image", partial(save_pipeline, generation, size=8), _REQUEST),)
SUITE = family_suite(f"{__name__}:CASES")
