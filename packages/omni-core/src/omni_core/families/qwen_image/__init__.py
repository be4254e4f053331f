"""Qwen-Image, which makes and edits pictures."""

from pathlib import Path

from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent


QWEN_IMAGE = Family(
    name="qwen-image",
    contract="1.5",
    title="Qwen-Image",
    recipes=[
        Recipe(_FOLDER / "qwen-image.yaml"),
        Recipe(_FOLDER / "qwen-image-edit.yaml", {"vision": "torchvision"}),
    ],
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    tensor_plans=f"{__name__}.parallel:TENSOR_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    vae_adapters=f"{__name__}.vae:VAE_ADAPTERS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request="omni_core.testing.seeded:picture_request",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    benchmarks={
        "blocks/blocks": f"{__name__}.benchmark_blocks:BLOCKS",
        "device/device-blocks": f"{__name__}.benchmark_device:DENOISERS",
    },
)
