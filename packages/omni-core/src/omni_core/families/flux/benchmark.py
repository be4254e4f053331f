"""Times Flux on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.flux.seeded import flux
from omni_core.testing.seeded import save_pipeline

_REQUEST = {"width": 384, "height": 384, "num_inference_steps": 8}

CASES = (diffusers_case("Flux", partial(save_pipeline, flux, size=6), _REQUEST),)
SUITE = family_suite(f"{__name__}:CASES")
