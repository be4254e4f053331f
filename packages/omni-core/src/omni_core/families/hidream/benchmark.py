"""Times HiDream-I1 on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.hidream.seeded import SIDE, full
from omni_core.testing.seeded import save_pipeline

_REQUEST = {"width": SIDE, "height": SIDE, "num_inference_steps": 4}

CASES = (diffusers_case("HiDream-I1", partial(save_pipeline, full, size=8), _REQUEST),)
SUITE = family_suite(f"{__name__}:CASES")
