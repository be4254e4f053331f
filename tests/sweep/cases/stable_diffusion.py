"""Stable Diffusion 1, 2 and XL, and the pipelines that are built from their parts."""

from sweep.case import Case, mask, picture
from sweep.parts import Part

SD = Case("StableDiffusionPipeline")
CASES = [
    SD,
    SD.variant("StableDiffusionImg2ImgPipeline", input=picture()),
    SD.variant("StableDiffusionInpaintPipeline", input=picture(), options={"mask_image": mask()}),
    Case(
        "QwenImagePipeline",
        {
            "transformer": Part(
                "QwenImageTransformer2DModel",
                num_layers=1,
                attention_head_dim=16,
                num_attention_heads=2,
                joint_attention_dim=32,
                axes_dims_rope=(4, 6, 6),
            )
        },
    ),
]
