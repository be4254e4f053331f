"""Stable Diffusion 1, 2, XL and 3. They need no recipe."""

from omni_core.plugin import Family

STABLE_DIFFUSION = Family(
    name="stable-diffusion",
    contract="1.4",
    title="Stable Diffusion",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    lora_converters=f"{__name__}.lora:LORA_CONVERTERS",
)
