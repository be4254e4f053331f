"""The picture pipelines that diffusers has deprecated, and still exports."""

import transformers
from diffusers.pipelines.deprecated.alt_diffusion import modeling_roberta_series as roberta
from diffusers.pipelines.deprecated.paint_by_example import PaintByExampleImageEncoder

from sweep.case import EDIT, INPAINT, Case, mask, picture
from sweep.cases.stable_diffusion import PRIOR, SD, UNET_2D, XL, XL_UNET
from sweep.cases.unets import (
    CASCADE,
    CASCADE_DECODER,
    DDPM,
    LOST_CLASS,
    PLAIN_UNET,
    SQUARE,
    SQUARE_MASK,
    VQ_MODEL,
    embeddings,
)
from sweep.parts import ENCODER, UNET, VISION, Part, seeded
from sweep.text import tokenizer


def roberta_encoder():
    config = roberta.RobertaSeriesConfig(**ENCODER, project_dim=32)
    return seeded(roberta.RobertaSeriesModelWithTransformation(config))


def example_encoder():
    config = transformers.CLIPVisionConfig(**VISION)
    return seeded(PaintByExampleImageEncoder(config, proj_size=32))


def clip_processor():
    return transformers.CLIPProcessor(Part("CLIPImageProcessor")(), tokenizer())


def colour_and_depth(pipeline, arguments):
    output = pipeline(**arguments)
    return {"images": [output.rgb[0], output.depth[0]]}


ALT = Case("AltDiffusionPipeline", {"text_encoder": roberta_encoder}, unloadable=LOST_CLASS)
AMUSED = Case(
    "AmusedPipeline",
    {
        "vqvae": VQ_MODEL.but(num_vq_embeddings=16, lookup_from_codebook=True),
        "scheduler": Part("AmusedScheduler", mask_token_id=16),
        "transformer": Part(
            "UVit2DModel",
            hidden_size=16,
            cond_embed_dim=32,
            micro_cond_encode_dim=2,
            micro_cond_embed_dim=10,
            encoder_hidden_size=32,
            vocab_size=17,
            codebook_size=16,
            in_channels=16,
            block_out_channels=16,
            num_res_blocks=1,
            block_num_heads=2,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
        ),
    },
)
XS_ADAPTER = Part(
    "ControlNetXSAdapter",
    conditioning_embedding_out_channels=(4, 4, 4, 4),
    num_attention_heads=2,
    block_out_channels=(4, 8),
    base_block_out_channels=UNET["block_out_channels"],
    down_block_types=UNET["down_block_types"],
    cross_attention_dim=32,
    max_norm_num_groups=2,
    use_linear_projection=False,
)
BOX = [0.1, 0.1, 0.6, 0.6]
GLIGEN = SD.variant(
    "StableDiffusionGLIGENPipeline",
    parts={"unet": UNET_2D.but(attention_type="gated")},
    options={"gligen_phrases": ["a cat"], "gligen_boxes": [BOX]},
)
UNCLIP_SUPER_RES = PLAIN_UNET.but(sample_size=32, in_channels=6)
UNCLIP = Case(
    "UnCLIPPipeline",
    {
        "prior": PRIOR,
        "decoder": UNET_2D.but(
            sample_size=16,
            in_channels=3,
            out_channels=6,
            class_embed_type="identity",
            down_block_types=("SimpleCrossAttnDownBlock2D", "ResnetDownsampleBlock2D"),
            up_block_types=("ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D"),
            mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        ),
        "text_proj": Part(
            "pipelines.deprecated.unclip.text_proj.UnCLIPTextProjModel",
            clip_embeddings_dim=32,
            time_embed_dim=32,
            cross_attention_dim=32,
        ),
        "super_res_first": UNCLIP_SUPER_RES,
        "super_res_last": UNCLIP_SUPER_RES,
        "decoder_scheduler": Part(
            "UnCLIPScheduler", variance_type="learned_range", prediction_type="sample"
        ),
        "super_res_scheduler": Part("UnCLIPScheduler", prediction_type="sample"),
    },
    options={"decoder_num_inference_steps": 2, "super_res_num_inference_steps": 2},
    unloadable=LOST_CLASS,
)
VERSATILE = Case(
    "VersatileDiffusionTextToImagePipeline", {"image_unet": UNET_2D, "text_unet": UNET_2D}
)
WUERSTCHEN = {
    "vqgan": CASCADE.parts["vqgan"].but(scale_factor=1e-4),
    "decoder": Part(
        "pipelines.deprecated.wuerstchen.WuerstchenDiffNeXt",
        c_cond=16,
        c_hidden=[16],
        nhead=[2],
        blocks=[1],
        level_config=["CTA"],
        inject_effnet=[True],
        clip_embd=32,
    ),
    "prior_prior": Part(
        "pipelines.deprecated.wuerstchen.WuerstchenPrior", c=16, c_cond=32, depth=1, nhead=2
    ),
}
ONE_STEP_EACH = {"jump_length": 1, "jump_n_sample": 1}

CASES = [
    ALT,
    ALT.variant("AltDiffusionImg2ImgPipeline", **EDIT),
    AMUSED,
    AMUSED.variant("AmusedImg2ImgPipeline", **EDIT),
    AMUSED.variant(
        "AmusedInpaintPipeline",
        input=picture(size=(128, 64)),
        options={"mask_image": mask((128, 64))},
    ),
    SD.variant(
        "StableDiffusionControlNetXSPipeline",
        parts={"controlnet": XS_ADAPTER, "unet": UNET_2D.but(layers_per_block=2)},
        input=picture(),
    ),
    XL.variant(
        "StableDiffusionXLControlNetXSPipeline",
        parts={
            "controlnet": XS_ADAPTER.but(cross_attention_dim=64),
            "unet": XL_UNET.but(layers_per_block=2),
        },
        input=picture(),
    ),
    DDPM.variant(
        "LDMPipeline",
        parts={"vqvae": VQ_MODEL.but(latent_channels=3), "unet": PLAIN_UNET.but(sample_size=4)},
    ),
    DDPM.variant(
        "PNDMPipeline",
        parts={"scheduler": Part("PNDMScheduler", beta_end=0.0002)},
        options={"num_inference_steps": 4},
    ),
    DDPM.variant("RePaintPipeline", input=SQUARE, options={**SQUARE_MASK, **ONE_STEP_EACH}),
    DDPM.variant(
        "ScoreSdeVePipeline", parts={"scheduler": Part("ScoreSdeVeScheduler", sigma_max=0.5)}
    ),
    DDPM.variant(
        "KarrasVePipeline",
        parts={"scheduler": Part("KarrasVeScheduler", sigma_max=0.7)},
        unloadable="has no attribute KarrasVeScheduler",
    ),
    SD.variant(
        "PaintByExamplePipeline",
        parts={"unet": UNET_2D.but(in_channels=9), "image_encoder": example_encoder},
        input=picture(),
        options={"mask_image": mask(), "example_image": picture(1)},
        unloadable=LOST_CLASS,
    ),
    SD.variant(
        "SemanticStableDiffusionPipeline",
        options={"editing_prompt": "snow", "edit_warmup_steps": 0},
    ),
    SD.variant(
        "StableDiffusionAttendAndExcitePipeline",
        options={
            "token_indices": [2],
            "attn_res": (4, 4),
            "width": 32,
            "max_iter_to_alter": 1,
            "thresholds": {},
        },
    ),
    SD.variant(
        "StableDiffusionDiffEditPipeline",
        options={
            "mask_image": embeddings(1, 4, 4).gt(0).float(),
            "image_latents": embeddings(1, 2, 4, 4, 4),
            "inpaint_strength": 1.0,
        },
        unaffected_by=("seed",),
        note="It takes what its `generate_mask` and `invert` return, so only Python can call it.",
    ),
    GLIGEN,
    GLIGEN.variant(
        "StableDiffusionGLIGENTextImagePipeline",
        parts={
            "unet": UNET_2D.but(attention_type="gated-text-image"),
            "processor": clip_processor,
            "image_project": Part("CLIPImageProjection", hidden_size=32),
        },
        options={
            "gligen_images": [picture()] * 20,
            "gligen_boxes": [BOX] * 20,
            "gligen_phrases": None,
        },
    ),
    SD.variant(
        "StableDiffusionLDM3DPipeline",
        parts={"vae": Part("AutoencoderKL", in_channels=4, out_channels=4)},
        stock={"output_type": "np"},
        call=colour_and_depth,
        note="Each sample has a picture and its depth map.",
    ),
    SD.variant("StableDiffusionPanoramaPipeline"),
    SD.variant("StableDiffusionPipelineSafe"),
    SD.variant("StableDiffusionSAGPipeline", options={"width": 96, "height": 96}),
    SD.variant(
        "CycleDiffusionPipeline",
        parts={"scheduler": Part("DDIMScheduler", set_alpha_to_one=False)},
        input=picture(),
        options={**EDIT["options"], "source_prompt": "a dog", "eta": 1.0},
    ),
    SD.variant("StableDiffusionInpaintPipelineLegacy", unloadable="expected [", **INPAINT),
    SD.variant("StableDiffusionModelEditingPipeline", parts={"scheduler": Part("DDIMScheduler")}),
    SD.variant(
        "StableDiffusionParadigmsPipeline", parts={"scheduler": Part("DDIMParallelScheduler")}
    ),
    SD.variant(
        "StableDiffusionPix2PixZeroPipeline",
        parts={"caption_generator": None, "caption_processor": None},
        options={
            "source_embeds": embeddings(1, 77, 32),
            "target_embeds": embeddings(1, 77, 32, seed=1),
        },
    ),
    UNCLIP.variant("UnCLIPPipeline", options={"prior_num_inference_steps": 2}),
    UNCLIP.variant("UnCLIPImageVariationPipeline", input=picture()),
    VERSATILE,
    VERSATILE.variant("VersatileDiffusionImageVariationPipeline", input=picture()),
    VERSATILE.variant(
        "VersatileDiffusionDualGuidedPipeline",
        input=picture(),
        refused="gives its blocks an argument that they lack",
        stock_fails="unexpected keyword argument 'encoder_attention_mask'",
    ),
    Case(
        "VQDiffusionPipeline",
        {
            "vqvae": VQ_MODEL.but(num_vq_embeddings=16, vq_embed_dim=4),
            "scheduler": Part("VQDiffusionScheduler", num_vec_classes=17),
            "transformer": Part(
                "Transformer2DModel",
                num_attention_heads=2,
                attention_head_dim=8,
                cross_attention_dim=32,
                sample_size=4,
                num_vector_embeds=17,
                num_embeds_ada_norm=100,
                norm_type="ada_norm",
            ),
            "learned_classifier_free_sampling_embeddings": Part(
                "pipelines.deprecated.vq_diffusion.LearnedClassifierFreeSamplingEmbeddings",
                learnable=True,
                hidden_size=32,
                length=77,
            ),
        },
        unloadable=LOST_CLASS,
    ),
    Case(
        "UniDiffuserPipeline",
        {
            "unet": Part(
                "UniDiffuserModel",
                text_dim=8,
                clip_img_dim=32,
                num_attention_heads=2,
                attention_head_dim=8,
                in_channels=4,
                out_channels=4,
                num_layers=2,
                sample_size=4,
                patch_size=2,
            ),
            "text_decoder": Part(
                "UniDiffuserTextDecoder",
                prefix_length=77,
                prefix_inner_dim=32,
                prefix_hidden_dim=8,
                vocab_size=64,
                n_embd=32,
                n_layer=1,
                n_head=2,
            ),
        },
        options={"width": 32},
        unloadable="Some tensors share memory",
        note="It makes a picture from a prompt, and no text.",
    ),
    CASCADE.variant("WuerstchenCombinedPipeline", parts=WUERSTCHEN),
    CASCADE_DECODER.variant("WuerstchenDecoderPipeline", parts=WUERSTCHEN),
]
