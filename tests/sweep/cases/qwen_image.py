"""Qwen-Image, and the other picture models whose text encoder is a Qwen."""

from sweep import text
from sweep.case import CONTROL, EDIT, HEIGHT, INPAINT, WIDTH, Case, fixed, mask, picture
from sweep.cases.flux import LONG_PROMPT, SMALL_AREA, VAE, VAE_2
from sweep.parts import LAYERS, QWEN3_VL, Part, with_layers

BLOCKS = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
ROPE = {**BLOCKS, "axes_dims_rope": (4, 6, 6)}
TRANSFORMER = Part("QwenImageTransformer2DModel", **ROPE, joint_attention_dim=32)
CONTROLNET = Part("QwenImageControlNetModel", **TRANSFORMER.config)
QWEN = Case("QwenImagePipeline", {"transformer": TRANSFORMER, "controlnet": CONTROLNET})
QWEN_EDIT = QWEN.variant(
    "QwenImageEditPipeline",
    input=picture(),
    patches={"calculate_dimensions": lambda area, ratio: (WIDTH, HEIGHT, None)},
)
SEE_THROUGH = picture()
SEE_THROUGH.putalpha(picture(1, mode="L"))

Z_BLOCKS = {"dim": 32, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
Z_TRANSFORMER = Part(
    "ZImageTransformer2DModel",
    **Z_BLOCKS,
    in_channels=4,
    n_layers=1,
    cap_feat_dim=32,
    axes_dims=[4, 6, 6],
)
Z_CONTROLNET = Part(
    "ZImageControlNetModel",
    **Z_BLOCKS,
    control_layers_places=[0],
    control_refiner_layers_places=[0],
    control_in_dim=4,
)
Z_IMAGE = Case(
    "ZImagePipeline",
    {
        "transformer": Z_TRANSFORMER,
        "controlnet": Z_CONTROLNET,
        "text_encoder": Part("Qwen3Model"),
        "vae": VAE,
    },
    options={"max_sequence_length": 32},
)

JOY_BLOCKS = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "text_dim": 32,
    "num_layers": 1,
    "rope_dim_list": [4, 6, 6],
}
JOY_SIZE = {"JoyImageEditImageProcessor.get_default_height_width": lambda *_, **__: (HEIGHT, WIDTH)}

KANDINSKY_TRANSFORMER = Part(
    "Kandinsky5Transformer3DModel",
    in_text_dim=32,
    in_text_dim2=32,
    time_dim=16,
    model_dim=32,
    ff_dim=32,
    num_text_blocks=1,
    num_visual_blocks=1,
    axes_dims=(4, 6, 6),
)


def layered_vae():
    vae = Part("AutoencoderKLQwenImage", input_channels=4)()
    # The picture is a few tokens among many, so they must be loud, and not drowned by biases.
    vae.quant_conv.weight.data *= 30
    for name, parameter in vae.encoder.named_parameters():
        parameter.data *= not name.endswith("bias")
    return vae


def kandinsky_5(name, transformer, **changes):
    sizes = fixed([(WIDTH, HEIGHT), (32, 32)])
    parts = {"transformer": transformer, "vae": VAE}
    return Case(name, parts, patches={f"{name}.resolutions": sizes}, **changes)


HUNYUAN_TRANSFORMER = Part(
    "HunyuanImageTransformer2DModel",
    **BLOCKS,
    in_channels=4,
    out_channels=4,
    num_single_layers=1,
    num_refiner_layers=1,
    text_embed_dim=32,
    rope_axes_dim=(8, 8),
    guidance_embeds=True,
)
HUNYUAN_VAE = {"latent_channels": 4, "layers_per_block": 1, "spatial_compression_ratio": 4}
IDEOGRAM = Part(
    "Ideogram4Transformer2DModel",
    **BLOCKS,
    in_channels=16,
    intermediate_size=32,
    adaln_dim=16,
    llm_features_dim=13 * 8,
    mrope_section=(4, 2, 2),
)

CASES = [
    QWEN,
    QWEN.variant("QwenImageImg2ImgPipeline", **EDIT),
    QWEN.variant("QwenImageInpaintPipeline", **INPAINT),
    QWEN.variant("QwenImageControlNetPipeline", **CONTROL),
    QWEN.variant(
        "QwenImageControlNetInpaintPipeline",
        parts={"controlnet": CONTROLNET.but(extra_condition_channels=4)},
        options={"control_mask": mask()},
        **CONTROL,
    ),
    QWEN_EDIT,
    QWEN_EDIT.variant("QwenImageEditInpaintPipeline", **INPAINT),
    QWEN_EDIT.variant(
        "QwenImageEditPlusPipeline", input=[picture(), picture(1)], patches=SMALL_AREA
    ),
    QWEN_EDIT.variant(
        "QwenImageLayeredPipeline",
        parts={
            "transformer": TRANSFORMER.but(use_additional_t_cond=True, use_layer3d_rope=True),
            "vae": layered_vae,
        },
        input=SEE_THROUGH,
        options={"layers": 2},
        patches=SMALL_AREA,
        call=lambda pipeline, arguments: {"images": pipeline(**arguments).images[0]},
        note="Each sample has a picture for each layer.",
    ),
    Case(
        "QwenImage21Pipeline",
        {
            "transformer": Part("QwenImage21Transformer2DModel", **ROPE, context_in_dim=32),
            "vae": Part(
                "AutoencoderKLQwenImage21", base_dim=8, decoder_base_dim=8, num_res_blocks=1
            ),
        },
        options={"width": 64},
    ),
    Z_IMAGE,
    Z_IMAGE.variant("ZImageImg2ImgPipeline", **EDIT),
    Z_IMAGE.variant("ZImageInpaintPipeline", **INPAINT),
    Z_IMAGE.variant("ZImageControlNetPipeline", **CONTROL),
    Z_IMAGE.variant(
        "ZImageControlNetInpaintPipeline",
        parts={"controlnet": Z_CONTROLNET.but(control_in_dim=9)},
        input=picture(),
        options={"mask_image": mask(), "control_image": picture(1)},
    ),
    Z_IMAGE.variant(
        "ZImageOmniPipeline",
        parts={
            "transformer": Z_TRANSFORMER.but(siglip_feat_dim=32),
            "siglip": Part("Siglip2VisionModel", **LAYERS, num_patches=16),
            "siglip_processor": Part("Siglip2ImageProcessor", max_num_patches=16),
        },
        note="With an input picture, diffusers runs it only in bfloat16.",
    ),
    Case(
        "JoyImageEditPipeline",
        {"transformer": Part("JoyImageEditTransformer3DModel", **JOY_BLOCKS)},
        input=picture(),
        patches=JOY_SIZE,
    ),
    Case(
        "JoyImageEditPlusPipeline",
        {"transformer": Part("JoyImageEditPlusTransformer3DModel", **JOY_BLOCKS)},
        input=[picture(), picture(1)],
        input_name="images",
        patches=JOY_SIZE,
    ),
    Case(
        "Krea2Pipeline",
        {
            "transformer": Part(
                "Krea2Transformer2DModel",
                **ROPE,
                num_key_value_heads=2,
                intermediate_size=32,
                text_hidden_dim=32,
                num_text_layers=3,
                text_num_attention_heads=2,
                text_num_key_value_heads=2,
                text_intermediate_size=32,
            ),
            "text_encoder_select_layers": [0, 1, 2],
            "tokenizer": text.chat_tokenizer,
        },
        options={"max_sequence_length": 32},
    ),
    Case(
        "NucleusMoEImagePipeline",
        {
            "transformer": Part(
                "NucleusMoEImageTransformer2DModel",
                **{**ROPE, "num_layers": 5},
                out_channels=16,
                joint_attention_dim=32,
                mlp_ratio=6,
                num_experts=4,
                moe_intermediate_dim=16,
                capacity_factors=2.0,
            )
        },
        options={"return_index": -1},
    ),
    Case(
        "Ideogram4Pipeline",
        {
            "transformer": IDEOGRAM,
            "unconditional_transformer": IDEOGRAM,
            "text_encoder": Part("Qwen3VLModel", **with_layers(QWEN3_VL, 36)),
            "vae": VAE_2,
        },
        options={"max_sequence_length": 32, "guidance_schedule": [7.0, 3.0]},
    ),
    kandinsky_5("Kandinsky5T2IPipeline", KANDINSKY_TRANSFORMER),
    kandinsky_5(
        "Kandinsky5I2IPipeline",
        KANDINSKY_TRANSFORMER.but(visual_cond=True),
        input=picture(),
        prompt=LONG_PROMPT,
        options={"negative_prompt": "snow , " * 8},
    ),
    Case(
        "HunyuanImagePipeline",
        {
            "transformer": HUNYUAN_TRANSFORMER.but(text_embed_2_dim=32),
            "vae": Part(
                "AutoencoderKLHunyuanImage",
                **HUNYUAN_VAE,
                in_channels=3,
                out_channels=3,
                block_out_channels=(32, 32, 32),
                sample_size=64,
                scaling_factor=0.7,
            ),
        },
    ),
    Case(
        "HunyuanImageRefinerPipeline",
        {
            "transformer": HUNYUAN_TRANSFORMER.but(
                in_channels=16, out_channels=8, patch_size=(1, 1, 1), rope_axes_dim=(4, 6, 6)
            ),
            "vae": Part(
                "AutoencoderKLHunyuanImageRefiner", **HUNYUAN_VAE, block_out_channels=(8, 8, 8)
            ),
        },
        prompt=LONG_PROMPT,
        input=picture(),
    ),
]
MOBILE = Case(
    "DreamLitePipeline",
    {
        "unet": Part(
            "DreamLiteUNetModel",
            block_out_channels=(16, 16, 16),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=2,
            cross_attention_dim=32,
            encoder_hid_dim=32,
            encoder_hid_dim_type="text_proj_rms",
            addition_embed_type="time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=8,
        ),
        "vae": Part(
            "AutoencoderTiny",
            encoder_block_out_channels=(8,) * 4,
            decoder_block_out_channels=(8,) * 4,
            num_encoder_blocks=(1,) * 4,
            num_decoder_blocks=(1,) * 4,
        ),
    },
)
CASES += [MOBILE, MOBILE.variant("DreamLiteMobilePipeline")]
