"""Stable Diffusion 1, 2 and XL, and the pipelines that are built from their parts."""

from sweep.case import CONTROL, CONTROLLED_EDIT, CONTROLLED_INPAINT, EDIT, INPAINT, Case, picture
from sweep.parts import IMAGE_VAE, UNET, VISION, Part

UNET_2D = Part("UNet2DConditionModel")
XL_CONDITIONS = {
    "cross_attention_dim": 64,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 32 + 6 * 4,
}
XL_UNET = UNET_2D.but(**XL_CONDITIONS)
NORMALIZER = Part("pipelines.stable_diffusion.StableUnCLIPImageNormalizer", embedding_dim=32)
PRIOR = Part(
    "PriorTransformer", num_attention_heads=2, attention_head_dim=8, num_layers=1, embedding_dim=32
)

SD = Case("StableDiffusionPipeline")
XL = Case(
    "StableDiffusionXLPipeline",
    {
        "unet": XL_UNET,
        "controlnet": Part("ControlNetModel", **XL_CONDITIONS),
        "scheduler": Part("EulerAncestralDiscreteScheduler"),
    },
)
UNION = XL.variant(
    "StableDiffusionXLControlNetUnionPipeline",
    parts={
        "controlnet": Part(
            "ControlNetUnionModel",
            **{**UNET, **XL_CONDITIONS},
            conditioning_embedding_out_channels=(4, 4, 4, 4),
            num_trans_channel=8,
            num_trans_head=2,
            num_proj_channel=8,
        )
    },
    options={"control_mode": 1},
)
ADAPTER = {"adapter": Part("T2IAdapter", channels=[8, 16], num_res_blocks=1)}
LCM = Case("LatentConsistencyModelPipeline", {"unet": UNET_2D.but(time_cond_proj_dim=8)})
UNCLIP = Case(
    "StableUnCLIPPipeline",
    {
        "unet": UNET_2D.but(
            class_embed_type="projection", projection_class_embeddings_input_dim=64
        ),
        "prior": PRIOR,
        "image_normalizer": NORMALIZER,
    },
)
MARIGOLD = Case(
    "MarigoldDepthPipeline",
    {"unet": UNET_2D.but(in_channels=8), "default_processing_resolution": 48},
    input=picture(),
)
LATENT_UPSCALER = UNET_2D.but(
    in_channels=8,
    out_channels=5,
    block_out_channels=(32, 32, 64, 64),
    down_block_types=("KDownBlock2D", *["KCrossAttnDownBlock2D"] * 3),
    up_block_types=(*["KCrossAttnUpBlock2D"] * 3, "KUpBlock2D"),
    mid_block_type=None,
    layers_per_block=2,
    attention_head_dim=8,
    norm_num_groups=None,
    act_fn="gelu",
    conv_in_kernel=1,
    conv_out_kernel=1,
    resnet_time_scale_shift="scale_shift",
    time_embedding_type="fourier",
    time_cond_proj_dim=128 + 32,
    timestep_post_act="gelu",
)
QUARTER_VAE = Part("AutoencoderKL", **{k: v[:3] for k, v in IMAGE_VAE.items() if "block_" in k})


def depth_estimator():
    model = Part(
        "DPTForDepthEstimation",
        **{**VISION, "num_hidden_layers": 4},
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
    )()
    model.head.head[-2].bias.data += 10  # Otherwise its last ReLU leaves a depth of zero.
    return model


CASES = [
    SD,
    SD.variant("StableDiffusionImg2ImgPipeline", **EDIT),
    SD.variant(
        "StableDiffusionInpaintPipeline", parts={"unet": UNET_2D.but(in_channels=9)}, **INPAINT
    ),
    SD.variant("StableDiffusionPAGPipeline"),
    SD.variant("StableDiffusionPAGImg2ImgPipeline", **EDIT),
    SD.variant("StableDiffusionPAGInpaintPipeline", **INPAINT),
    SD.variant("StableDiffusionControlNetPipeline", input=picture()),
    SD.variant("StableDiffusionControlNetImg2ImgPipeline", **CONTROLLED_EDIT),
    SD.variant("StableDiffusionControlNetInpaintPipeline", **CONTROLLED_INPAINT),
    SD.variant("StableDiffusionControlNetPAGPipeline", input=picture()),
    SD.variant("StableDiffusionControlNetPAGInpaintPipeline", **CONTROLLED_INPAINT),
    SD.variant("StableDiffusionAdapterPipeline", parts=ADAPTER, input=picture()),
    SD.variant("StableDiffusionImageVariationPipeline", input=picture()),
    SD.variant(
        "StableDiffusionInstructPix2PixPipeline",
        parts={"unet": UNET_2D.but(in_channels=8)},
        input=picture(),
    ),
    SD.variant(
        "StableDiffusionDepth2ImgPipeline",
        parts={
            "unet": UNET_2D.but(in_channels=5),
            "depth_estimator": depth_estimator,
            "feature_extractor": Part("DPTImageProcessor", size={"height": 16, "width": 16}),
        },
        **EDIT,
    ),
    SD.variant(
        "StableDiffusionUpscalePipeline",
        parts={"unet": UNET_2D.but(in_channels=7, num_class_embeds=100), "vae": QUARTER_VAE},
        input=picture(size=(16, 8)),
    ),
    SD.variant(
        "StableDiffusionLatentUpscalePipeline",
        parts={
            "unet": LATENT_UPSCALER,
            "scheduler": Part("EulerDiscreteScheduler", prediction_type="sample"),
        },
        input=picture(size=(64, 64)),
    ),
    UNCLIP.variant("StableUnCLIPPipeline", options={"prior_num_inference_steps": 2}),
    UNCLIP.variant("StableUnCLIPImg2ImgPipeline", input=picture()),
    LCM,
    LCM.variant("LatentConsistencyModelImg2ImgPipeline", **EDIT),
    XL,
    XL.variant("StableDiffusionXLImg2ImgPipeline", **EDIT),
    XL.variant("StableDiffusionXLInpaintPipeline", **INPAINT),
    XL.variant("StableDiffusionXLPAGPipeline"),
    XL.variant("StableDiffusionXLPAGImg2ImgPipeline", **EDIT),
    XL.variant("StableDiffusionXLPAGInpaintPipeline", **INPAINT),
    XL.variant("StableDiffusionXLControlNetPipeline", input=picture()),
    XL.variant("StableDiffusionXLControlNetImg2ImgPipeline", **CONTROLLED_EDIT),
    XL.variant("StableDiffusionXLControlNetInpaintPipeline", **CONTROLLED_INPAINT),
    XL.variant("StableDiffusionXLControlNetPAGPipeline", input=picture()),
    XL.variant("StableDiffusionXLControlNetPAGImg2ImgPipeline", **CONTROLLED_EDIT),
    XL.variant("StableDiffusionXLAdapterPipeline", parts=ADAPTER, input=picture()),
    XL.variant(
        "StableDiffusionXLInstructPix2PixPipeline",
        parts={"unet": XL_UNET.but(in_channels=8)},
        input=picture(),
    ),
    UNION.variant("StableDiffusionXLControlNetUnionPipeline", **CONTROL),
    UNION.variant("StableDiffusionXLControlNetUnionImg2ImgPipeline", **CONTROLLED_EDIT),
    UNION.variant("StableDiffusionXLControlNetUnionInpaintPipeline", **CONTROLLED_INPAINT),
    MARIGOLD.variant(
        "MarigoldDepthPipeline",
        parts={"prediction_type": "depth"},
        call=lambda pipeline, arguments: {"images": pipeline(**arguments).prediction},
        note="Its picture is grey, from black for the nearest point to white for the farthest.",
    ),
    MARIGOLD.variant(
        "MarigoldNormalsPipeline",
        parts={"prediction_type": "normals"},
        call=lambda pipeline, arguments: {
            "images": pipeline.image_processor.visualize_normals(pipeline(**arguments).prediction)
        },
        note="Its picture is a normal map.",
    ),
    MARIGOLD.variant(
        "MarigoldIntrinsicsPipeline",
        parts={
            "unet": UNET_2D.but(in_channels=12, out_channels=8),
            "prediction_type": "intrinsics",
            "target_properties": {
                "target_names": ["albedo", "material"],
                "albedo": {"prediction_space": "srgb"},
                "material": {"prediction_space": "stack", "sub_target_names": ["a", "b", None]},
            },
        },
        call=lambda pipeline, arguments: {"images": pipeline(**arguments).prediction},
        note="Each sample has a picture for each of the model's targets.",
    ),
]
