"""Flux and Flux 2. They run as any diffusers pipeline does, so they need no recipe."""

from omni_core.plugin import Family

FLUX = Family(
    name="flux",
    contract="1.5",
    title="Flux",
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    vae_adapters=f"{__name__}.vae:VAE_ADAPTERS",
    conformance_models=f"{__name__}.conformance:CONFORMANCE_MODELS",
    lora_converters=f"{__name__}.lora:LORA_CONVERTERS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request="omni_core.testing.seeded:picture_request",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    benchmarks={
        "blocks/blocks": f"{__name__}.benchmark_blocks:BLOCKS",
        "device/device-blocks": f"{__name__}.benchmark_device:DENOISERS",
        "host-time/host-time": f"{__name__}.benchmark_host_time:WORKLOAD",
    },
)
