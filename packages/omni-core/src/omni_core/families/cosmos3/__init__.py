"""Cosmos3, which makes video with sound."""

from pathlib import Path

from omni_core.families.cosmos3.layout import ACTIVATION, activation_of
from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent


COSMOS3 = Family(
    name="cosmos3",
    contract="1.4",
    title="Cosmos3",
    recipes=[Recipe(_FOLDER / "cosmos3.yaml", {"cosmos": "cosmos-guardrail"})],
    recognize=lambda files: ("diffusion",) if activation_of(files) == ACTIVATION else (),
    topologies={"cosmos3_omni_deploy": ("diffusion",)},
    stages={"diffusion": f"{__name__}.stage:Cosmos3Stage"},
    keys={"diffusion": f"{__name__}.keys:Cosmos3Keys"},
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    step_caches=f"{__name__}.step_caches:STEP_CACHES",
    sample_request=f"{__name__}.conformance:sample_request",
    benchmarks={"families/family-cosmos3": f"{__name__}.benchmark:SUITE"},
)
