"""Cosmos3 Edge, a small Cosmos3 on a Nemotron backbone, which makes video without sound.

It has Cosmos3's classes, so that family's parallel plans and step caches serve it too.
"""

from pathlib import Path

from omni_core.families.cosmos3 import COSMOS3
from omni_core.families.cosmos3.layout import activation_of
from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent

ACTIVATION = "relu2"
"""Nemotron's activation, by which Edge is told from Cosmos3."""


COSMOS3_EDGE = Family(
    name="cosmos3-edge",
    contract="1.4",
    title="Cosmos3 Edge",
    recipes=[Recipe(_FOLDER / "cosmos3-edge.yaml", {"cosmos": "cosmos-guardrail"})],
    recognize=lambda files: ("diffusion",) if activation_of(files) == ACTIVATION else (),
    stages={"diffusion": f"{__name__}.stage:Cosmos3EdgeStage"},
    keys=COSMOS3.keys,
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request=COSMOS3.sample_request,
    benchmarks={"families/family-cosmos3-edge": f"{__name__}.benchmark:SUITE"},
)
