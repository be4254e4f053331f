"""Times Stable Diffusion XL and 3 on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.stable_diffusion.seeded import sd3, sdxl
from omni_core.testing.seeded import save_pipeline

_REQUEST = {"width": 384, "height": 384, "num_inference_steps": 8}

CASES = (
    diffusers_case("Stable Diffusion XL", partial(save_pipeline, sdxl, size=2), _REQUEST),
    diffusers_case("Stable Diffusion 3", partial(save_pipeline, sd3, size=6), _REQUEST),
)
SUITE = family_suite(f"{__name__}:CASES")
