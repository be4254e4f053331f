"""Pipelines that have neither a recipe nor code of their own."""

from string import ascii_lowercase
from typing import Any

import diffusers
import transformers

from omni_core.bench.families import diffusers_parts as parts

_PROJECTING = "CLIPTextModelWithProjection"
_LATENTS = {"latent_channels": 16, "scaling_factor": 0.36, "shift_factor": 0.12}


def sdxl(size: int) -> Any:
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32 * size, 64 * size),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2 * size,
        use_linear_projection=True,
        cross_attention_dim=2 * parts.TEXT_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + parts.TEXT_WIDTH,
    )
    return diffusers.StableDiffusionXLPipeline(
        **_encoders(parts.clip(), parts.clip(_PROJECTING)),
        vae=parts.image_vae(size),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(
            beta_schedule="scaled_linear", steps_offset=1, timestep_spacing="leading"
        ),
    )


def flux(size: int) -> Any:
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=size,
        attention_head_dim=32,
        joint_attention_dim=parts.TEXT_WIDTH,
        pooled_projection_dim=parts.TEXT_WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(8, 12, 12),
    )
    return diffusers.FluxPipeline(
        **_encoders(parts.clip(), parts.t5()),
        vae=parts.image_vae(size, **_LATENTS),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )


def sd3(size: int) -> Any:
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        num_layers=2,
        num_attention_heads=size,
        attention_head_dim=32,
        joint_attention_dim=parts.TEXT_WIDTH,
        caption_projection_dim=32 * size,
        pooled_projection_dim=parts.TEXT_WIDTH,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    half = parts.TEXT_WIDTH // 2
    return diffusers.StableDiffusion3Pipeline(
        **_encoders(parts.clip(_PROJECTING, half), parts.clip(_PROJECTING, half), parts.t5()),
        vae=parts.image_vae(size, **_LATENTS),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def ltx2(size: int) -> Any:
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *ascii_lowercase]
    encoder = transformers.Gemma3Config(
        text_config=parts.DECODER,
        vision_config={**parts.ENCODER, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    connector = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        text_encoder=transformers.Gemma3ForConditionalGeneration(encoder),
        tokenizer=transformers.GemmaTokenizer({w: i for i, w in enumerate(words)}, merges=[]),
        connectors=LTX2TextConnectors(
            caption_channels=parts.TEXT_WIDTH,
            text_proj_in_factor=parts.ENCODER["num_hidden_layers"] + 1,
            rope_type="split",
            **{f"{m}_connector_{k}": v for m in ("video", "audio") for k, v in connector.items()},
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            in_channels=16,
            out_channels=16,
            num_attention_heads=size,
            attention_head_dim=32,
            cross_attention_dim=32 * size,
            audio_in_channels=32,
            audio_out_channels=32,
            audio_num_attention_heads=size,
            audio_attention_head_dim=16,
            audio_cross_attention_dim=16 * size,
            num_layers=2,
            caption_channels=parts.TEXT_WIDTH,
            rope_type="split",
        ),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=16,
            block_out_channels=[16 * size * times for times in (1, 2, 4, 8)],
            decoder_block_out_channels=[16 * size * times for times in (1, 2, 4)],
            layers_per_block=[1] * 5,
            decoder_layers_per_block=[1] * 4,
            decoder_causal=False,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=32, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2
        ),
        vocoder=LTX2Vocoder(hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
    )


def _encoders(*pairs: tuple[Any, Any]) -> dict[str, Any]:
    return {
        name + suffix: part
        for suffix, pair in zip(("", "_2", "_3"), pairs, strict=False)
        for name, part in zip(("text_encoder", "tokenizer"), pair, strict=True)
    }


_REQUEST = {"width": 384, "height": 384, "num_inference_steps": 8}

CASES = (
    parts.case("Stable Diffusion XL", sdxl, 2, _REQUEST),
    parts.case("Flux", flux, 6, _REQUEST),
    parts.case("Stable Diffusion 3", sd3, 6, _REQUEST),
    parts.case("LTX-2, with sound", ltx2, 8, _REQUEST | {"num_frames": 17}),
)
