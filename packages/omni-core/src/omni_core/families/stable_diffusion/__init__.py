"""Stable Diffusion 1, 2, XL and 3. They need no recipe."""

from omni_core.plugin import Family

STABLE_DIFFUSION = Family(
    name="stable-diffusion",
    contract="1.5",
    title="Stable Diffusion",
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    lora_converters=f"{__name__}.lora:LORA_CONVERTERS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request="omni_core.testing.seeded:picture_request",
    benchmarks={
        "all/vae": f"{__name__}.benchmark_vae:SUITE",
        "sd-unet/sd-unet": f"{__name__}.benchmark_unet:SUITE",
        "host-time/host-time": f"{__name__}.benchmark_host_time:WORKLOAD",
        "memory/tiling": f"{__name__}.benchmark_workloads:TRAINED_VAE",
        "memory/tiling-large": f"{__name__}.benchmark_workloads:TRAINED_VAE",
        "memory/plan": f"{__name__}.benchmark_workloads:PLAN",
    },
)
