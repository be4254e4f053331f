"""Z-Image, which makes pictures."""

from pathlib import Path

from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent


Z_IMAGE = Family(
    name="z-image",
    contract="1.5",
    title="Z-Image",
    recipes=[Recipe(_FOLDER / "z-image.yaml")],
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request="omni_core.testing.seeded:picture_request",
    lora_converters=f"{__name__}.lora:LORA_CONVERTERS",
    benchmarks={"families/family-z-image": f"{__name__}.benchmark:SUITE"},
)
