"""LTX-Video and LTX-2, and the Sana models for video."""

from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

from sweep.case import Case, clip, picture
from sweep.parts import DECODER, VISION, Part

_SIZE = (64, 32)
_CLIP = clip(9, size=_SIZE)
_OPTIONS = {"width": 64, "height": 32, "num_frames": 9, "max_sequence_length": 16}
_UPSAMPLING = {"num_frames": None, "max_sequence_length": None, "width": None, "height": None}
_LATENTS = "takes the latents of another pipeline"

_VAE = Part(
    "AutoencoderKLLTXVideo",
    latent_channels=8,
    block_out_channels=(8, 8, 8, 8),
    decoder_block_out_channels=(8, 8, 8, 8),
    layers_per_block=(1,) * 5,
    decoder_layers_per_block=(1,) * 5,
)
_VAE_2 = Part(
    "AutoencoderKLLTX2Video",
    latent_channels=16,
    block_out_channels=(16, 32, 64, 128),
    decoder_block_out_channels=(16, 32, 64),
    layers_per_block=(1,) * 5,
    decoder_layers_per_block=(1,) * 4,
    decoder_causal=False,
    decoder_spatial_padding_mode="zeros",
    spatial_compression_ratio=32,
    temporal_compression_ratio=8,
)
_UPSAMPLER = {"mid_channels": 32, "num_blocks_per_stage": 1}
_TRANSFORMER_2 = Part(
    "LTX2VideoTransformer3DModel",
    in_channels=16,
    out_channels=16,
    num_attention_heads=1,
    attention_head_dim=32,
    cross_attention_dim=32,
    audio_in_channels=32,
    audio_out_channels=32,
    audio_num_attention_heads=1,
    audio_attention_head_dim=16,
    audio_cross_attention_dim=16,
    num_layers=1,
    caption_channels=32,
    rope_type="split",
)
_CONNECTOR = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "num_layers": 1,
    "num_learnable_registers": 4,
}

LTX = Case(
    "LTXPipeline",
    {
        "vae": _VAE,
        "transformer": Part(
            "LTXVideoTransformer3DModel",
            in_channels=8,
            out_channels=8,
            num_attention_heads=2,
            attention_head_dim=12,
            cross_attention_dim=24,
            num_layers=1,
            caption_channels=32,
        ),
        "latent_upsampler": Part(
            "pipelines.ltx.modeling_latent_upsampler.LTXLatentUpsamplerModel",
            in_channels=8,
            **_UPSAMPLER,
        ),
    },
    options=_OPTIONS,
)
LTX2 = Case(
    "LTX2Pipeline",
    {
        "vae": _VAE_2,
        "transformer": _TRANSFORMER_2,
        "text_encoder": Part(
            "Gemma3ForConditionalGeneration",
            text_config=DECODER,
            vision_config=VISION,
            mm_tokens_per_image=4,
        ),
        "connectors": Part(
            "pipelines.ltx2.LTX2TextConnectors",
            caption_channels=32,
            text_proj_in_factor=3,
            rope_type="split",
            **{
                f"{stream}_connector_{key}": value
                for stream in ("video", "audio")
                for key, value in _CONNECTOR.items()
            },
        ),
        "audio_vae": Part(
            "AutoencoderKLLTX2Audio",
            base_channels=32,
            ch_mult=(1, 1, 1),
            num_res_blocks=1,
            latent_channels=2,
        ),
        "vocoder": Part(
            "pipelines.ltx2.LTX2Vocoder",
            hidden_channels=64,
            resnet_kernel_sizes=[3],
            resnet_dilations=[[1]],
        ),
        "latent_upsampler": Part(
            "pipelines.ltx2.latent_upsampler.LTX2LatentUpsamplerModel", in_channels=16, **_UPSAMPLER
        ),
    },
    options={**_OPTIONS, "spatio_temporal_guidance_blocks": [0]},
)
SANA = Case(
    "SanaVideoPipeline",
    {
        "vae": Part("AutoencoderKLWan"),
        "scheduler": Part("FlowMatchEulerDiscreteScheduler"),
        "transformer": Part(
            "SanaVideoTransformer3DModel",
            num_attention_heads=2,
            attention_head_dim=12,
            num_layers=1,
            num_cross_attention_heads=2,
            cross_attention_head_dim=12,
            cross_attention_dim=24,
            caption_channels=32,
        ),
    },
    options={"width": 64, "num_frames": 5, "use_resolution_binning": False},
    stock={"num_frames": None, "frames": 5},
)


def _upsampling(case, name):
    return case.variant(
        name,
        options={**_UPSAMPLING, "spatio_temporal_guidance_blocks": None},
        stock={"width": 64, "height": 32},
        input=_CLIP,
        input_name="video",
        note="The result has twice the sides of the input.",
    )


def _with(name, wrap):
    """Returns a call that wraps one of stock's arguments as the pipeline takes it."""
    return lambda pipeline, arguments: pipeline(**{**arguments, name: wrap(arguments[name])})


CASES = [
    LTX,
    LTX.variant("LTXImageToVideoPipeline", input=picture(size=_SIZE)),
    LTX.variant(
        "LTXConditionPipeline",
        options={"num_frames": 17},
        input=_CLIP,
        input_name="video",
        call=_with("video", lambda frames: [frames]),
    ),
    LTX.variant(
        "LTXI2VLongMultiPromptPipeline",
        options={"num_frames": 17, "decode_horizontal_tiles": 1, "decode_vertical_tiles": 1},
        input=picture(size=_SIZE),
        input_name="cond_image",
        call=lambda pipeline, arguments: pipeline(**arguments, seed=None, output_type="np"),
        note="Its own `seed` is left out, so that the request's seed decides all the noise.",
    ),
    _upsampling(LTX, "LTXLatentUpsamplePipeline"),
    LTX2,
    LTX2.variant("LTX2ImageToVideoPipeline", input=picture(size=_SIZE)),
    LTX2.variant(
        "LTX2ConditionPipeline",
        options={"num_frames": 17},
        input=_CLIP,
        input_name="conditions",
        call=_with("conditions", LTX2VideoCondition),
    ),
    LTX2.variant(
        "LTX2InContextPipeline",
        input=_CLIP,
        input_name="reference_conditions",
        call=_with("reference_conditions", LTX2ReferenceCondition),
    ),
    LTX2.variant(
        "LTX2DFRPipeline",
        parts={"transformer": _TRANSFORMER_2.but(use_keyframes_abs_pos_embedding=True)},
        options={"spatio_temporal_guidance_blocks": None, "num_frames": 25, "sigmas": [1.0, 0.5]},
    ),
    _upsampling(LTX2, "LTX2LatentUpsamplePipeline"),
    Case("LTX2HDRPipeline", None, refused="makes linear HDR frames, and omni's videos have 8 bits"),
    Case("LTX2DFRTemporalRefinePipeline", None, refused=_LATENTS),
    Case("LTX2VideoDiffusionDecodePipeline", None, refused=_LATENTS),
    Case("SanaWMLTX2Refiner", None, refused=_LATENTS),
    SANA,
    SANA.variant("SanaImageToVideoPipeline", input=picture(size=_SIZE)),
    Case(
        "SanaWMPipeline",
        {
            "vae": _VAE_2,
            "transformer": Part(
                "SanaWMTransformer3DModel",
                in_channels=16,
                num_layers=2,
                hidden_size=32,
                num_attention_heads=2,
                softmax_every_n=2,
                linear_head_dim=16,
                chunk_plucker_post_attn_blocks=2,
                caption_channels=32,
            ),
        },
        input=picture(size=(80, 32)),
        options={**_OPTIONS, "action": "w-8", "intrinsics": [40.0, 40.0, 40.0, 16.0]},
        call=lambda pipeline, arguments: {"frames": pipeline(**arguments).frames},
    ),
]
