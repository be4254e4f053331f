"""Times LTX-2 on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.ltx2.seeded import ltx2
from omni_core.testing.seeded import save_pipeline

_REQUEST = {"width": 384, "height": 384, "num_frames": 17, "num_inference_steps": 8}

CASES = (diffusers_case("LTX-2, with sound", partial(save_pipeline, ltx2, size=8), _REQUEST),)
SUITE = family_suite(f"{__name__}:CASES")
