"""Wan 2.1 and 2.2, which make video from text or from a picture."""

from pathlib import Path

from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent


WAN = Family(
    name="wan",
    contract="1.5",
    title="Wan",
    recipes=[
        Recipe(_FOLDER / "wan.yaml"),
        Recipe(_FOLDER / "wan-i2v.yaml"),
        Recipe(_FOLDER / "wan-2.2.yaml"),
    ],
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    vae_adapters=f"{__name__}.vae:VAE_ADAPTERS",
    conformance_models=f"{__name__}.conformance:CONFORMANCE_MODELS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    step_caches=f"{__name__}.step_caches:STEP_CACHES",
    sample_request=f"{__name__}.conformance:sample_request",
    lora_converters=f"{__name__}.lora:LORA_CONVERTERS",
    benchmarks={
        "all/wan": f"{__name__}.benchmark_vae:SUITE",
        "blocks/blocks": f"{__name__}.benchmark_blocks:BLOCKS",
        "device/device-blocks": f"{__name__}.benchmark_device:DENOISERS",
        "device/device-offload": f"{__name__}.benchmark_workloads:OFFLOAD",
        "memory/offload": f"{__name__}.benchmark_workloads:OFFLOAD",
        "memory/plan": f"{__name__}.benchmark_workloads:PLAN",
        "scaling/allgather": f"{__name__}.benchmark_workloads:OFFLOAD",
        "scaling/ulysses": f"{__name__}.benchmark_workloads:ULYSSES",
    },
)
