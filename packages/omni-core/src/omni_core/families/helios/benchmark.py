"""Times Helios on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.helios.seeded import base
from omni_core.testing.seeded import save_pipeline

# Two chunks, at a length that diffusers makes too.
_REQUEST = {"width": 96, "height": 64, "num_frames": 65, "num_inference_steps": 4}

CASES = (diffusers_case("Helios Base", partial(save_pipeline, base, size=4), _REQUEST),)
SUITE = family_suite(f"{__name__}:CASES")
