"""Times Cosmos3 Edge on omni beside diffusers, on seeded weights."""

from functools import partial

from omni_core.bench.diffusers_case import diffusers_case
from omni_core.bench.family_suite import family_suite
from omni_core.families.cosmos3_edge.seeded import generation
from omni_core.testing.seeded import save_pipeline

_REQUEST = {
    "width": 192,
    "height": 192,
    "num_frames": 9,
    "num_inference_steps": 8,
    "guidance_scale": 5.0,
}

CASES = (diffusers_case("Cosmos3 Edge", partial(save_pipeline, generation, size=4), _REQUEST),)
SUITE = family_suite(f"{__name__}:CASES")
