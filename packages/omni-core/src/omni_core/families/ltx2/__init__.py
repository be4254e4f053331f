"""LTX-2, which makes video with sound. It needs no recipe."""

from omni_core.plugin import Family

LTX2 = Family(
    name="ltx-2",
    contract="1.4",
    title="LTX-2",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request=f"{__name__}.seeded:sample_request",
    benchmarks={"families/family-ltx-2": f"{__name__}.benchmark:SUITE"},
)
