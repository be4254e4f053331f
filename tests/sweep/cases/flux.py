"""Flux 1 and 2, and the models that share their blocks."""

import json

import transformers

from sweep import text
from sweep.case import (
    CONTROL,
    CONTROLLED_EDIT,
    CONTROLLED_INPAINT,
    EDIT,
    HEIGHT,
    INPAINT,
    PROMPT,
    WIDTH,
    Case,
    mask,
    picture,
)
from sweep.parts import DECODER, IMAGE_VAE, QWEN3_VL, VISION, Part, with_layers

BLOCKS = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "joint_attention_dim": 32,
    "axes_dims_rope": (4, 6, 6),
}
VAE = Part("AutoencoderKL", shift_factor=0.1, scaling_factor=0.4)
VAE_2 = Part("AutoencoderKLFlux2", **IMAGE_VAE, latent_channels=4)
SHORT = {"max_sequence_length": 32}
LONG_PROMPT = "a mat , " * 4 + PROMPT
"""For a pipeline that drops more tokens than its template has in our vocabulary."""
SMALL_AREA = {"calculate_dimensions": lambda area, ratio: (WIDTH, HEIGHT)}

TRANSFORMER = Part(
    "FluxTransformer2DModel", **BLOCKS, pooled_projection_dim=32, guidance_embeds=True
)
FLUX = Case(
    "FluxPipeline",
    {
        "transformer": TRANSFORMER,
        "controlnet": Part("FluxControlNetModel", **TRANSFORMER.config),
        "vae": VAE,
        "scheduler": Part("FlowMatchEulerDiscreteScheduler", use_dynamic_shifting=True),
    },
    options=SHORT,
)
WITH_CONTROL = {"transformer": TRANSFORMER.but(in_channels=32, out_channels=16)}
FILL = {"transformer": TRANSFORMER.but(in_channels=16 + 16 + 256, out_channels=16)}
KONTEXT = FLUX.variant(
    "FluxKontextPipeline",
    input=picture(),
    stock={"max_area": WIDTH * HEIGHT},
    patches={"PREFERRED_KONTEXT_RESOLUTIONS": [(WIDTH, HEIGHT)]},
)


def chroma_transformer():
    model = Part("ChromaTransformer2DModel", **BLOCKS, approximator_hidden_dim=32)()
    model.register_to_config(guidance_embeds=False)  # The inpainting pipeline needs this stray key.
    return model


CHROMA = Case(
    "ChromaPipeline",
    {
        "transformer": chroma_transformer,
        "vae": VAE,
    },
    options=SHORT,
)
TRANSFORMER_2 = Part(
    "Flux2Transformer2DModel",
    **{**BLOCKS, "axes_dims_rope": (4, 4, 4, 4), "joint_attention_dim": 64},
)
KLEIN = Case(
    "Flux2KleinPipeline",
    {"transformer": TRANSFORMER_2.but(guidance_embeds=False), "vae": VAE_2},
    options={**SHORT, "text_encoder_out_layers": (1, 2)},
)
MISTRAL_3 = {
    "text_config": {**DECODER, "model_type": "mistral"},
    "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 16},
}
FIBO = Case(
    "BriaFiboPipeline",
    {
        "transformer": Part(
            "BriaFiboTransformer2DModel",
            **{**BLOCKS, "joint_attention_dim": 64},
            text_encoder_dim=32,
        ),
        "text_encoder": Part("SmolLM3ForCausalLM", **DECODER),
        "vae": Part("AutoencoderKLWan", patch_size=2, in_channels=12, out_channels=12),
    },
    # An empty negative prompt is a token past the end of our vocabulary.
    options={"negative_prompt": "snow", "width": 64},
)
LONGCAT = Case(
    "LongCatImagePipeline",
    {
        "transformer": Part("LongCatImageTransformer2DModel", **{**BLOCKS, "in_channels": 64}),
        "vae": VAE.but(latent_channels=16),
    },
)


def pixtral_processor():
    images = transformers.PixtralImageProcessor()
    return transformers.PixtralProcessor(
        images, text.chat_tokenizer(), chat_template=text.CHAT_TEMPLATE, image_token="<image>"
    )


CASES = [
    FLUX,
    FLUX.variant("FluxImg2ImgPipeline", **EDIT),
    FLUX.variant("FluxInpaintPipeline", **INPAINT),
    FLUX.variant("FluxFillPipeline", parts=FILL, **INPAINT),
    FLUX.variant("FluxControlPipeline", parts=WITH_CONTROL, **CONTROL),
    FLUX.variant("FluxControlImg2ImgPipeline", parts=WITH_CONTROL, **CONTROLLED_EDIT),
    FLUX.variant("FluxControlInpaintPipeline", parts=WITH_CONTROL, **CONTROLLED_INPAINT),
    FLUX.variant("FluxControlNetPipeline", **CONTROL),
    FLUX.variant("FluxControlNetImg2ImgPipeline", **CONTROLLED_EDIT),
    FLUX.variant("FluxControlNetInpaintPipeline", **CONTROLLED_INPAINT),
    KONTEXT,
    KONTEXT.variant("FluxKontextInpaintPipeline", **INPAINT),
    CHROMA,
    CHROMA.variant("ChromaImg2ImgPipeline", **EDIT),
    CHROMA.variant("ChromaInpaintPipeline", **INPAINT),
    KLEIN,
    KLEIN.variant("Flux2KleinKVPipeline", input=picture(size=(64, 64))),
    KLEIN.variant(
        "Flux2KleinInpaintPipeline",
        input=picture(size=(96, 64)),
        options={**INPAINT["options"], "mask_image": mask((96, 64)), "width": 96, "height": 64},
    ),
    KLEIN.variant(
        "Flux2Pipeline",
        parts={
            "transformer": TRANSFORMER_2,
            "text_encoder": Part("Mistral3ForConditionalGeneration", **MISTRAL_3),
            "tokenizer": pixtral_processor,
        },
        options={"max_sequence_length": 96},
    ),
    Case(
        "BriaPipeline",
        {"transformer": Part("BriaTransformer2DModel", **BLOCKS), "vae": VAE},
        options=SHORT,
    ),
    FIBO,
    FIBO.variant(
        "BriaFiboEditPipeline",
        prompt=json.dumps({"edit_instruction": PROMPT}),
        input=[picture(seed, (64, 32)) for seed in (0, 1)],
    ),
    Case(
        "BriaFibo2Pipeline",
        {
            "transformer": Part(
                "BriaFibo2Transformer2DModel",
                in_channels=4,
                dim=32,
                n_layers=5,
                n_refiner_layers=1,
                n_heads=2,
                cap_feat_dim=3 * 8,
                injection_layer_ids=(0, 1, 2, 3, 4),
                perceiver_num_layers=1,
                min_num_gist_tokens=4,
                max_num_gist_tokens=8,
                gist_step=4,
                axes_dims=(4, 6, 6),
            ),
            "text_encoder": Part("Qwen3VLForConditionalGeneration", **with_layers(QWEN3_VL, 36)),
            "vae": VAE_2,
        },
    ),
    LONGCAT.variant("LongCatImagePipeline", options={"enable_prompt_rewrite": False}),
    LONGCAT.variant(
        "LongCatImageEditPipeline",
        input=picture(),
        patches=SMALL_AREA,
        options={"guidance_scale": 15},
    ),
    Case(
        "OvisImagePipeline",
        {"transformer": Part("OvisImageTransformer2DModel", **BLOCKS, out_channels=16), "vae": VAE},
        prompt=LONG_PROMPT,
    ),
    Case(
        "ErnieImagePipeline",
        {
            "transformer": Part(
                "ErnieImageTransformer2DModel",
                hidden_size=32,
                num_attention_heads=2,
                num_layers=1,
                ffn_hidden_size=32,
                in_channels=16,
                out_channels=16,
                text_in_dim=32,
                rope_axes_dim=(4, 6, 6),
            ),
            "text_encoder": Part("Mistral3Model", **MISTRAL_3),
            "vae": VAE_2,
        },
    ),
]
