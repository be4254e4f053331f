"""The other picture models whose denoiser is a transformer."""

from functools import partial, partialmethod

from diffusers.pipelines.shap_e import ShapERenderer

from sweep import text
from sweep.case import CONTROL, EDIT, INPAINT, Case, fixed, mask, picture
from sweep.cases.flux import VAE
from sweep.cases.stable_diffusion import PRIOR
from sweep.parts import DECODER, Part, seeded

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
BLOCKS = {**HEADS, "num_layers": 2, "in_channels": 4, "out_channels": 4}
SHORT = {"max_sequence_length": 32}
UNBINNED = {"use_resolution_binning": False}

SD3_BLOCKS = {
    **BLOCKS,
    "sample_size": 4,
    "joint_attention_dim": 64,
    "caption_projection_dim": 32,
    "pooled_projection_dim": 64,
    "pos_embed_max_size": 16,
}
SD3_CONTROLNET = Part("SD3ControlNetModel", **SD3_BLOCKS)
SD3 = Case(
    "StableDiffusion3Pipeline",
    {
        "transformer": Part("SD3Transformer2DModel", **SD3_BLOCKS),
        "controlnet": SD3_CONTROLNET,
        "text_encoder_3": Part("T5EncoderModel", d_model=64),
        "vae": VAE,
    },
    options=SHORT,
)
PIXART = Case(
    "PixArtAlphaPipeline",
    {
        "transformer": Part(
            "PixArtTransformer2DModel",
            **{**BLOCKS, "out_channels": 8},
            sample_size=4,
            cross_attention_dim=32,
            caption_channels=32,
        )
    },
    options={**SHORT, **UNBINNED},
)
SANA_BLOCKS = {
    **BLOCKS,
    "num_cross_attention_heads": 2,
    "cross_attention_head_dim": 16,
    "cross_attention_dim": 32,
    "caption_channels": 32,
}
SANA = Case(
    "SanaPipeline",
    {
        "transformer": Part("SanaTransformer2DModel", **SANA_BLOCKS),
        "controlnet": Part("SanaControlNetModel", **{**SANA_BLOCKS, "num_layers": 1}),
        "vae": Part(
            "AutoencoderDC",
            latent_channels=4,
            encoder_block_out_channels=(8,) * 4,
            decoder_block_out_channels=(8,) * 4,
            encoder_layers_per_block=(1,) * 4,
            decoder_layers_per_block=(1,) * 4,
            encoder_qkv_multiscales=((),) * 4,
            decoder_qkv_multiscales=((),) * 4,
        ),
    },
    options={**UNBINNED, "width": 64, "complex_human_instruction": ["a", "cat"]},
)
SPRINT = SANA.variant(
    "SanaSprintPipeline",
    parts={
        "transformer": Part("SanaTransformer2DModel", **SANA_BLOCKS, guidance_embeds=True),
        "scheduler": Part("SCMScheduler"),
    },
)
HUNYUAN_BLOCKS = {
    **HEADS,
    "in_channels": 4,
    "patch_size": 2,
    "sample_size": 4,
    "hidden_size": 32,
    "cross_attention_dim": 32,
    "cross_attention_dim_t5": 32,
    "pooled_projection_dim": 16,
}
HUNYUAN = Case(
    "HunyuanDiTPipeline",
    {
        "transformer": Part("HunyuanDiT2DModel", **HUNYUAN_BLOCKS, num_layers=4),
        "controlnet": Part(
            "HunyuanDiT2DControlNetModel", **HUNYUAN_BLOCKS, transformer_num_layers=4
        ),
        "text_encoder_2": Part("T5EncoderModel"),
        "tokenizer_2": partial(text.tokenizer, 256),
    },
    options=UNBINNED,
)
COGVIEW_BLOCKS = {**BLOCKS, "text_embed_dim": 32, "time_embed_dim": 16, "condition_dim": 4}
COGVIEW_4 = Case(
    "CogView4Pipeline",
    {
        "transformer": Part("CogView4Transformer2DModel", **COGVIEW_BLOCKS),
        "text_encoder": Part("GlmModel", **DECODER),
        "vae": VAE,
    },
)
LUMINA_BLOCKS = {"hidden_size": 32, "num_layers": 1, "num_attention_heads": 2, "num_kv_heads": 2}
PRX_BLOCKS = {
    "context_in_dim": 32,
    "hidden_size": 32,
    "num_heads": 2,
    "depth": 1,
    "axes_dim": [8, 8],
}
PRX = Case(
    "PRXPipeline",
    {
        "transformer": Part("PRXTransformer2DModel", **PRX_BLOCKS, in_channels=4),
        "text_encoder": Part("Qwen3Model"),
        "vae": VAE,
    },
    options=UNBINNED,
)
SHAP_E_PRIOR = PRIOR.but(
    embedding_dim=16,
    num_embeddings=32,
    embedding_proj_dim=32,
    clip_embed_dim=32,
    additional_embeddings=0,
    encoder_hid_proj_type=None,
    added_emb_type=None,
)


def shap_e_renderer():
    shapes = ((8, 93), (8, 8), (8, 8), (8, 8))
    model = seeded(ShapERenderer(param_shapes=shapes, d_latent=16, d_hidden=8))
    model.mlp.mlp[-1].bias.data += 1  # Otherwise nothing is dense enough to be seen.
    return model


FEW_RAYS = {"ray_batch_size": 20 * 8 * 8, "n_coarse_samples": 4, "n_fine_samples": 4}
SHAP_E = Case(
    "ShapEPipeline",
    {
        "prior": SHAP_E_PRIOR,
        "scheduler": Part("HeunDiscreteScheduler", prediction_type="sample", clip_sample=True),
        "shap_e_renderer": shap_e_renderer,
    },
    options={"frame_size": 8},
    patches={
        "ShapERenderer.decode_to_image": partialmethod(ShapERenderer.decode_to_image, **FEW_RAYS)
    },
    call=lambda pipeline, arguments: {"images": pipeline(**arguments).images[0]},
    note="Each sample has 20 pictures, which go round the object. There is no mesh.",
)

CASES = [
    SD3,
    SD3.variant("StableDiffusion3Img2ImgPipeline", **EDIT),
    SD3.variant(
        "StableDiffusion3InpaintPipeline",
        parts={
            "transformer": Part(
                "SD3Transformer2DModel", **{**SD3_BLOCKS, "in_channels": 16, "out_channels": 16}
            ),
            "vae": VAE.but(latent_channels=16),
        },
        **INPAINT,
    ),
    SD3.variant("StableDiffusion3PAGPipeline"),
    SD3.variant("StableDiffusion3PAGImg2ImgPipeline", **EDIT),
    SD3.variant("StableDiffusion3ControlNetPipeline", **CONTROL),
    SD3.variant(
        "StableDiffusion3ControlNetInpaintingPipeline",
        parts={"controlnet": SD3_CONTROLNET.but(extra_conditioning_channels=1)},
        options={"control_mask": mask()},
        **CONTROL,
    ),
    PIXART,
    PIXART.variant("PixArtSigmaPipeline"),
    PIXART.variant("PixArtSigmaPAGPipeline"),
    SANA,
    SANA.variant("SanaPAGPipeline"),
    SANA.variant(
        "SanaControlNetPipeline", input=picture(size=(64, 32)), input_name="control_image"
    ),
    SPRINT,
    SPRINT.variant(
        "SanaSprintImg2ImgPipeline", input=picture(size=(64, 32)), options={"strength": 0.5}
    ),
    HUNYUAN,
    HUNYUAN.variant("HunyuanDiTPAGPipeline"),
    HUNYUAN.variant("HunyuanDiTControlNetPipeline", **CONTROL),
    COGVIEW_4,
    COGVIEW_4.variant(
        "CogView4ControlPipeline",
        parts={
            "transformer": Part(
                "CogView4Transformer2DModel", **{**COGVIEW_BLOCKS, "in_channels": 8}
            )
        },
        **CONTROL,
    ),
    Case(
        "CogView3PlusPipeline",
        {
            "transformer": Part(
                "CogView3PlusTransformer2DModel", **COGVIEW_BLOCKS, pos_embed_max_size=16
            )
        },
        options=SHORT,
    ),
    Case(
        "AuraFlowPipeline",
        {
            "transformer": Part(
                "AuraFlowTransformer2DModel",
                **HEADS,
                num_mmdit_layers=1,
                num_single_dit_layers=1,
                joint_attention_dim=32,
                caption_projection_dim=32,
            )
        },
        options=SHORT,
    ),
    Case(
        "LuminaPipeline",
        {
            "transformer": Part("LuminaNextDiT2DModel", **LUMINA_BLOCKS, cross_attention_dim=32),
            "text_encoder": Part("GemmaModel", **DECODER),
        },
    ),
    Case(
        "Lumina2Pipeline",
        {
            "transformer": Part(
                "Lumina2Transformer2DModel",
                **LUMINA_BLOCKS,
                in_channels=4,
                num_refiner_layers=1,
                axes_dim_rope=(4, 6, 6),
                cap_feat_dim=32,
            ),
            "vae": VAE,
        },
        options={"max_sequence_length": 64},
    ),
    Case(
        "HiDreamImagePipeline",
        {
            "transformer": Part(
                "HiDreamImageTransformer2DModel",
                **{**BLOCKS, "num_layers": 1},
                patch_size=2,
                num_single_layers=1,
                caption_channels=[32, 32],
                text_emb_dim=64,
                axes_dims_rope=(8, 4, 4),
                max_resolution=(8, 8),
                llama_layers=[0, 1],
            ),
            "vae": VAE,
        },
        options={**SHORT, "width": 64, "height": 16},
        patches={"HiDreamImagePipeline.default_sample_size": fixed(4)},
    ),
    Case(
        "OmniGenPipeline",
        {
            "transformer": Part(
                "OmniGenTransformer2DModel",
                hidden_size=32,
                num_attention_heads=2,
                num_key_value_heads=2,
                intermediate_size=32,
                num_layers=1,
                pad_token_id=0,
                vocab_size=64,
                pos_embed_max_size=16,
                rope_scaling={"long_factor": [1] * 8, "short_factor": [1] * 8, "type": "su"},
            ),
            "scheduler": Part(
                "FlowMatchEulerDiscreteScheduler", invert_sigmas=True, num_train_timesteps=1
            ),
        },
    ),
    PRX,
    PRX.variant(
        "PRXPixelPipeline",
        parts={
            "transformer": Part("PRXTransformer2DModel", **PRX_BLOCKS, in_channels=3, patch_size=8),
            "prompt_max_tokens": 32,
        },
    ),
    Case(
        "DiTPipeline",
        {
            "transformer": Part(
                "DiTTransformer2DModel", **{**BLOCKS, "out_channels": 8}, sample_size=4
            )
        },
        options={"class_labels": [3]},
    ),
    SHAP_E,
    SHAP_E.variant("ShapEImg2ImgPipeline", parts={"prior": SHAP_E_PRIOR}, input=picture()),
]
