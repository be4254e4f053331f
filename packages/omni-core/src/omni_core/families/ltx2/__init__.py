"""LTX-2, which makes video with sound. It needs no recipe."""

from omni_core.plugin import Family

LTX2 = Family(
    name="ltx-2",
    contract="1.4",
    title="LTX-2",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
)
