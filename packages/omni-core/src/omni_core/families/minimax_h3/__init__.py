"""MiniMax-H3, which makes video with sound, and FastH3, its distilled students."""

from pathlib import Path

from omni_core.families.minimax_h3.layout import recognize
from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent


MINIMAX_H3 = Family(
    name="minimax-h3",
    contract="1.4",
    title="MiniMax-H3",
    recipes=[
        Recipe(_FOLDER / "minimax-h3.yaml", {"vision": "torchvision"}),
        Recipe(_FOLDER / "minimax-h3-stages.yaml", {"vision": "torchvision"}),
    ],
    recognize=recognize,
    topologies={
        "minimax_h3_disaggregated": (
            {"kind": "diffusion", "model_stage": "encoder"},
            {"kind": "diffusion", "model_loaded": {"text_encoder": False}},
        )
    },
    stages={"diffusion": f"{__name__}.stage:H3Stage"},
    keys={"diffusion": f"{__name__}.keys:H3Keys"},
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    vae_adapters=f"{__name__}.vae:VAE_ADAPTERS",
    seeded_checkpoint=f"{__name__}.seeded:save",
    conformance_models=f"{__name__}.conformance:CONFORMANCE_MODELS",
    sample_request=f"{__name__}.conformance:sample_request",
    benchmarks={
        "device/device-vae": f"{__name__}.benchmark_vae:SUITE",
        "device/device-vsa": f"{__name__}.benchmark_vsa:DEVICE_SUITE",
        "vsa/vsa": f"{__name__}.benchmark_vsa:CPU_SUITE",
        "families/family-minimax-h3": f"{__name__}.benchmark:SUITE",
    },
)

FASTH3 = Family(
    name="fasth3",
    contract="1.4",
    title="FastH3",
    recipes=[Recipe(_FOLDER / "fasth3-a100.yaml", {"vision": "torchvision"})],
    lora_converters=f"{__name__}.fasth3:LORA_CONVERTERS",
)
