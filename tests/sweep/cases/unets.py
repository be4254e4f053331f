"""The picture models, beside Stable Diffusion, whose denoiser is a UNet."""

import torch
from diffusers.pipelines.deepfloyd_if import IFWatermarker
from diffusers.pipelines.kandinsky.text_encoder import MCLIPConfig, MultilingualCLIP

from sweep.case import EDIT, INPAINT, Case, mask, picture
from sweep.cases.stable_diffusion import PRIOR, UNET_2D
from sweep.parts import ENCODER, IMAGE_VAE, Part, seeded

PLAIN_UNET = Part(
    "UNet2DModel",
    sample_size=16,
    block_out_channels=(8, 16),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
    norm_num_groups=2,
)
VQ_MODEL = Part("VQModel", **IMAGE_VAE, latent_channels=4, num_vq_embeddings=64)
DDPM = Case("DDPMPipeline", {"unet": PLAIN_UNET})


def watermarker():
    model = IFWatermarker()
    model.watermark_image += 255  # It starts as wholly transparent.
    return model


IF_UNET = UNET_2D.but(sample_size=32, in_channels=3, out_channels=6)
IF = Case(
    "IFPipeline",
    {
        "unet": IF_UNET,
        "scheduler": Part("DDPMScheduler", variance_type="learned_range", beta_end=0.002),
        "watermarker": watermarker,
    },
)
IF_UPSCALER = IF.variant(
    "IFSuperResolutionPipeline",
    parts={"unet": IF_UNET.but(in_channels=6, class_embed_type="timestep")},
    input=picture(size=(12, 8)),
)
SQUARE = picture(size=(32, 32))
SQUARE_MASK = {"mask_image": mask((32, 32))}


def embeddings(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def multilingual_clip():
    return seeded(MultilingualCLIP(MCLIPConfig(32, 32, **ENCODER)))


LOST_CLASS = "`diffusers` has no class"
"""diffusers does not find the models that it has moved in among its deprecated pipelines."""
FROM_PRIOR = "It takes its prior's embeddings as tensors, so only Python can call it."
EMBEDS = {"image_embeds": embeddings(1, 32), "negative_image_embeds": embeddings(1, 32, seed=1)}
WIDE = picture(size=(128, 64))
WIDE_EDIT = {**EDIT, "input": WIDE}
SQUARE_EDIT = {"input": picture(size=(64, 64)), "options": {**EDIT["options"], "width": 64}}
WIDE_INPAINT = {"input": WIDE, "options": {"mask_image": mask(WIDE.size)}}
SWAPPED = {"width": 64, "height": 128}  # These take their width for their height.
KANDINSKY_UNET = UNET_2D.but(
    out_channels=8,
    encoder_hid_dim=32,
    encoder_hid_dim_type="text_image_proj",
    addition_embed_type="text_image",
)
KANDINSKY_22_UNET = KANDINSKY_UNET.but(
    encoder_hid_dim_type="image_proj", addition_embed_type="image"
)
KANDINSKY = Case(
    "KandinskyPipeline",
    {
        "unet": KANDINSKY_UNET,
        "text_encoder": multilingual_clip,
        "movq": VQ_MODEL,
        "prior_prior": PRIOR,
        "prior_scheduler": Part("UnCLIPScheduler", prediction_type="sample"),
    },
    options={"width": 128, "height": 64},
)
KANDINSKY_22 = KANDINSKY.variant(
    "KandinskyV22Pipeline",
    parts={"unet": KANDINSKY_22_UNET, "scheduler": Part("DDPMScheduler", beta_end=0.002)},
)
KANDINSKY_3 = KANDINSKY_22.variant(
    "Kandinsky3Pipeline",
    parts={
        "unet": Part(
            "Kandinsky3UNet",
            time_embedding_dim=8,
            groups=2,
            attention_head_dim=4,
            layers_per_block=2,
            block_out_channels=(16, 32),
            cross_attention_dim=8,
            encoder_hid_dim=32,
        ),
        "text_encoder": Part("T5EncoderModel"),
    },
)


def kandinsky_cases(base, prefix, edit):
    """Returns the decoders of one version of Kandinsky, alone and combined with the prior."""
    masked_unet = {"unet": base.parts["unet"].but(in_channels=9)}
    decoders = [
        base,
        base.variant(f"{prefix}Img2ImgPipeline", **edit),
        base.variant(f"{prefix}InpaintPipeline", parts=masked_unet, **WIDE_INPAINT),
    ]
    for decoder in decoders:
        yield decoder.variant(decoder.name, options=EMBEDS, note=FROM_PRIOR)
        combined = decoder.name.replace("Pipeline", "CombinedPipeline")
        yield decoder.variant(combined, options={"prior_num_inference_steps": 2})


HINTED = KANDINSKY_22.variant(
    "KandinskyV22ControlnetPipeline",
    parts={"unet": KANDINSKY_22_UNET.but(in_channels=8, addition_embed_type="image_hint")},
    options={**EMBEDS, "hint": 30 * embeddings(1, 3, 64, 128)},
    note=FROM_PRIOR,
)
CASCADE_UNET = Part(
    "StableCascadeUNet",
    conditioning_dim=16,
    block_out_channels=(16, 16),
    num_attention_heads=(2, 2),
    down_num_layers_per_block=(1, 1),
    up_num_layers_per_block=(1, 1),
    clip_text_pooled_in_channels=32,
)
CASCADE = Case(
    "StableCascadeCombinedPipeline",
    {
        "decoder": CASCADE_UNET.but(
            in_channels=4, out_channels=4, patch_size=2, effnet_in_channels=16
        ),
        "prior_prior": CASCADE_UNET.but(
            clip_text_in_channels=32, clip_image_in_channels=32, switch_level=(False,)
        ),
        "vqgan": Part(
            "pipelines.deprecated.wuerstchen.PaellaVQModel",
            bottleneck_blocks=1,
            embed_dim=16,
            num_vq_embeddings=8,
            scale_factor=0.01,
        ),
    },
    options={"width": 128, "height": 128, "prior_num_inference_steps": 2},
    unloadable=LOST_CLASS,
)
CASCADE_DECODER = CASCADE.variant(
    "StableCascadeDecoderPipeline",
    options={
        **dict.fromkeys(CASCADE.options),
        "image_embeddings": embeddings(1, 16, 3, 3),
    },
    note=FROM_PRIOR,
)

CASES = [
    DDPM,
    DDPM.variant("DDIMPipeline", parts={"scheduler": Part("DDIMScheduler", clip_sample=True)}),
    DDPM.variant("ConsistencyModelPipeline", parts={"unet": PLAIN_UNET.but(num_class_embeds=10)}),
    Case(
        "LDMSuperResolutionPipeline",
        {"unet": PLAIN_UNET.but(in_channels=6), "vqvae": VQ_MODEL.but(latent_channels=3)},
        input=SQUARE,
    ),
    Case(
        "LDMTextToImagePipeline",
        {"unet": UNET_2D, "bert": Part("CLIPTextModel"), "vqvae": Part("AutoencoderKL")},
    ),
    IF,
    IF.variant("IFImg2ImgPipeline", input=SQUARE, options=EDIT["options"]),
    IF.variant("IFInpaintingPipeline", input=SQUARE, options={**INPAINT["options"], **SQUARE_MASK}),
    IF_UPSCALER,
    IF_UPSCALER.variant(
        "IFImg2ImgSuperResolutionPipeline",
        input=picture(size=(8, 8)),
        options={**EDIT["options"], "original_image": SQUARE},
    ),
    IF_UPSCALER.variant(
        "IFInpaintingSuperResolutionPipeline",
        input=picture(size=(8, 8)),
        options={**EDIT["options"], "original_image": SQUARE, **SQUARE_MASK},
    ),
    *kandinsky_cases(KANDINSKY, "Kandinsky", SQUARE_EDIT),
    *kandinsky_cases(KANDINSKY_22, "KandinskyV22", {**WIDE_EDIT, "stock": SWAPPED}),
    HINTED,
    HINTED.variant("KandinskyV22ControlnetImg2ImgPipeline", stock=SWAPPED, **WIDE_EDIT),
    KANDINSKY_3,
    KANDINSKY_3.variant(
        "Kandinsky3Img2ImgPipeline", stock={"width": None, "height": None}, **WIDE_EDIT
    ),
    CASCADE,
    CASCADE_DECODER,
]
