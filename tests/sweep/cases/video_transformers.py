"""The video transformers that have a VAE of their own, or no relatives."""

import numpy as np
import torch

from sweep import text
from sweep.case import Case, clip, mask, picture
from sweep.cases.wan import as_tensor
from sweep.parts import DECODER, QWEN_VL_TEXT, VISION, Part
from sweep.rescaled import dimmed

_FRAMES = {"num_frames": 5}
_SMALL_VAE = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_HUNYUAN_VAE = Part("AutoencoderKLHunyuanVideo", **_SMALL_VAE, latent_channels=4)
_ROPE = {"text_embed_dim": 32, "rope_axes_dim": (4, 6, 6), **_HEADS}
_HUNYUAN = {
    **_ROPE,
    "in_channels": 4,
    "out_channels": 4,
    "num_single_layers": 1,
    "num_refiner_layers": 1,
    "pooled_projection_dim": 32,
}
_GUIDER = Part("ClassifierFreeGuidance", guidance_scale=3.0)
_KANDINSKY = {
    "time_dim": 16,
    "model_dim": 32,
    "ff_dim": 32,
    "num_visual_blocks": 1,
    "axes_dims": (4, 6, 6),
    "in_visual_dim": 4,
    "out_visual_dim": 4,
}
_KANDINSKY_TEXT = {"in_text_dim": 32, "in_text_dim2": 32, "num_text_blocks": 1}
_COGVIDEO = Part(
    "CogVideoXTransformer3DModel",
    **_HEADS,
    in_channels=4,
    out_channels=4,
    time_embed_dim=8,
    text_embed_dim=32,
    sample_width=6,
    sample_height=4,
    sample_frames=9,
    max_text_seq_length=16,
    use_rotary_positional_embeddings=True,
)
_EASYANIMATE = Part(
    "EasyAnimateTransformer3DModel",
    **_HEADS,
    in_channels=4,
    out_channels=4,
    patch_size=2,
    mmdit_layers=1,
    time_embed_dim=8,
    text_embed_dim=32,
)
# Stand-ins for templates that are only cut off by their length in the real tokens.
_TEMPLATE = {"template": "system {}", "crop_start": 1}
_PICTURE_TEMPLATE = {
    "template": "<|end_header_id|><image><|end_header_id|>{} . . . <|end_header_id|>",
    "crop_start": 3,
    "image_emb_start": 1,
    "image_emb_end": 5,
    "image_emb_len": 4,
}


def _channels_first(frames):
    return as_tensor(frames).transpose(1, 2)


def _llava_tokenizer():
    return text.chat_tokenizer(extra_special_tokens=["<|end_header_id|>"])


def _with_tiling(pipeline, arguments):
    pipeline.vae.enable_tiling()
    return pipeline(**arguments)


def _easyanimate_vae():
    vae = Part("AutoencoderKLMagvit", **_SMALL_VAE, latent_channels=4)()
    vae.register_to_config(cache_mag_vae=True)  # The published configuration has this extra key.
    return vae


def _easyanimate_mask():
    pixels = torch.from_numpy(np.array(mask())).float()
    return pixels.expand(1, 1, 5, -1, -1)


COGVIDEO = Case(
    "CogVideoXPipeline",
    {
        "transformer": _COGVIDEO,
        "vae": Part("AutoencoderKLCogVideoX", **_SMALL_VAE, latent_channels=4),
        "scheduler": Part("CogVideoXDDIMScheduler", clip_sample=False),
    },
    options={"num_frames": 9, "max_sequence_length": 16},
)
HUNYUAN = Case(
    "HunyuanVideoPipeline",
    {
        "transformer": Part("HunyuanVideoTransformer3DModel", **_HUNYUAN),
        "vae": _HUNYUAN_VAE,
        "text_encoder": Part("LlamaModel", num_hidden_layers=3),
    },
    options={**_FRAMES, "prompt_template": _TEMPLATE, "max_sequence_length": 16},
)
HUNYUAN_15 = Case(
    "HunyuanVideo15Pipeline",
    {
        "transformer": Part(
            "HunyuanVideo15Transformer3DModel",
            **_ROPE,
            in_channels=9,
            out_channels=4,
            num_refiner_layers=1,
            text_embed_2_dim=32,
            image_embed_dim=32,
            target_size=48,
        ),
        "vae": Part(
            "AutoencoderKLHunyuanVideo15",
            latent_channels=4,
            block_out_channels=(8, 8, 8, 8, 8),
            layers_per_block=1,
        ),
        "text_encoder": Part("Qwen2_5_VLTextModel", num_hidden_layers=3),
        "guider": _GUIDER,
    },
    options=_FRAMES,
)
EASYANIMATE = Case(
    "EasyAnimatePipeline",
    {
        "transformer": _EASYANIMATE,
        "vae": _easyanimate_vae,
        "text_encoder": Part(
            "Qwen2VLForConditionalGeneration",
            text_config=QWEN_VL_TEXT,
            vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        ),
    },
    options=_FRAMES,
    stock={"negative_prompt": ""},
)
KANDINSKY = Case(
    "Kandinsky5T2VPipeline",
    {
        "transformer": Part("Kandinsky5Transformer3DModel", **_KANDINSKY, **_KANDINSKY_TEXT),
        "vae": _HUNYUAN_VAE,
    },
    options=_FRAMES,
)
MOTIF = Case(
    "MotifVideoPipeline",
    {
        "transformer": Part("MotifVideoTransformer3DModel", **_ROPE, num_single_layers=1),
        "text_encoder": Part(
            "T5Gemma2Encoder",
            text_config={**DECODER, "dropout_rate": 0.0},
            vision_config=VISION,
            mm_tokens_per_image=4,
        ),
        "scheduler": Part("FlowMatchEulerDiscreteScheduler"),
        "guider": _GUIDER,
    },
    options={**_FRAMES, "max_sequence_length": 16},
)

CASES = [
    COGVIDEO,
    COGVIDEO.variant(
        "CogVideoXImageToVideoPipeline",
        parts={"transformer": _COGVIDEO.but(in_channels=8)},
        input=picture(),
    ),
    COGVIDEO.variant(
        "CogVideoXVideoToVideoPipeline",
        options={"num_frames": None, "strength": 0.5, "num_inference_steps": 4},
        input=clip(9),
        input_name="video",
    ),
    COGVIDEO.variant(
        "CogVideoXFunControlPipeline",
        parts={"transformer": _COGVIDEO.but(in_channels=8)},
        options={"num_frames": None},
        input=clip(9),
        input_name="control_video",
    ),
    HUNYUAN,
    HUNYUAN.variant(
        "HunyuanSkyreelsImageToVideoPipeline",
        parts={"transformer": HUNYUAN.parts["transformer"].but(in_channels=8)},
        input=picture(),
    ),
    HUNYUAN.variant(
        "HunyuanVideoImageToVideoPipeline",
        parts={
            "transformer": HUNYUAN.parts["transformer"].but(
                in_channels=9, image_condition_type="latent_concat"
            ),
            "text_encoder": Part(
                "LlavaForConditionalGeneration",
                text_config={**DECODER, "model_type": "llama", "num_hidden_layers": 3},
                vision_config=VISION,
                image_token_index=text.IDS["<image>"],
                pad_token_id=0,
            ),
            "tokenizer": _llava_tokenizer,
        },
        input=picture(),
        options={"prompt_template": _PICTURE_TEMPLATE},
        stock={"num_frames": 9},
        note="The checkpoints that drop their first four frames are asked for four more.",
    ),
    HUNYUAN.variant(
        "HunyuanVideoFramepackPipeline",
        parts={
            "transformer": Part(
                "HunyuanVideoFramepackTransformer3DModel",
                **_HUNYUAN,
                has_image_proj=True,
                image_proj_dim=32,
                has_clean_x_embedder=True,
            )
        },
        input=picture(),
        options={"num_frames": 17, "latent_window_size": 2},
        stock={"num_frames": 10},
        note="It makes exactly `num_frames`, where diffusers makes whole sections.",
    ),
    HUNYUAN_15,
    HUNYUAN_15.variant("HunyuanVideo15ImageToVideoPipeline", input=picture()),
    EASYANIMATE,
    Case(
        "EasyAnimateControlPipeline",
        None,
        refused="it gives its own `encode_prompt` an argument that is not there",
    ),
    EASYANIMATE.variant(
        "EasyAnimateInpaintPipeline",
        parts={"transformer": _EASYANIMATE.but(in_channels=9)},
        input=clip(5),
        input_name="video",
        options={"mask_video": mask()},
        stock={"video": _channels_first(clip(5)), "mask_video": _easyanimate_mask()},
    ),
    KANDINSKY,
    KANDINSKY.variant(
        "Kandinsky5I2VPipeline",
        parts={"transformer": KANDINSKY.parts["transformer"].but(visual_cond=True)},
        options={"num_frames": 21},  # It matches its first latents to the four after them.
        input=picture(),
    ),
    KANDINSKY.variant(
        "Kandinsky6TI2VAPipeline",
        parts={
            "transformer": Part(
                "Kandinsky6Transformer3DModel",
                **_KANDINSKY,
                **_KANDINSKY_TEXT,
                in_audio_dim=4,
                out_audio_dim=4,
            ),
            "audio_vae": Part(
                "MMAudioVAE", mel_bins=8, latent_channels=4, hidden_channels=8, layers_per_block=1
            ),
            "vocoder": Part(
                "MMAudioVocoder",
                num_mels=8,
                upsample_initial_channel=64,
                resblock_kernel_sizes=(3,),
                resblock_dilation_sizes=((1,),),
            ),
        },
    ),
    Case(
        "Kandinsky6SRPipeline",
        {
            "transformer": Part(
                "Kandinsky6SRTransformer3DModel",
                **_KANDINSKY,
                nabla_window=(1, 1, 1),
                tile_sizes=((128, 128),),
            ),
            "vae": Part(
                "Kandinsky6SRVAE",
                latent_channels=4,
                encoder_block_out_channels=(4,) * 5,
                decoder_block_out_channels=(4,) * 5,
                layers_per_block=1,
            ),
        },
        input=clip(5, size=(64, 64)),
        input_name="video",
        options={"resolution_scale": 2},
    ),
    MOTIF,
    MOTIF.variant(
        "MotifVideoImage2VideoPipeline",
        parts={"transformer": MOTIF.parts["transformer"].but(image_embed_dim=32)},
        input=picture(),
    ),
    Case(
        "MochiPipeline",
        {
            "transformer": Part(
                "MochiTransformer3DModel",
                **{**_HEADS, "num_layers": 2},
                pooled_projection_dim=16,
                text_embed_dim=32,
                time_embed_dim=8,
            ),
            "vae": dimmed(
                Part(
                    "AutoencoderKLMochi",
                    encoder_block_out_channels=(32,) * 4,
                    decoder_block_out_channels=(32,) * 4,
                    layers_per_block=(1,) * 5,
                ),
                "decoder.proj_out",
                0.1,
            ),
        },
        options={"num_frames": 7, "max_sequence_length": 16},
    ),
    Case(
        "LattePipeline",
        {
            "transformer": Part(
                "LatteTransformer3DModel",
                **_HEADS,
                in_channels=4,
                out_channels=8,
                cross_attention_dim=32,
                sample_size=4,
                patch_size=2,
                norm_type="ada_norm_single",
                caption_channels=32,
                video_length=3,
            )
        },
        options={"num_frames": 3, "clean_caption": False},
        stock={"num_frames": None, "video_length": 3},
    ),
    Case(
        "AllegroPipeline",
        {
            "transformer": Part(
                "AllegroTransformer3DModel",
                num_attention_heads=2,
                attention_head_dim=12,
                num_layers=1,
                cross_attention_dim=24,
                caption_channels=32,
            ),
            "vae": Part(
                "AutoencoderKLAllegro",
                **{**_SMALL_VAE, "block_out_channels": (2, 2, 4, 4)},
                sample_size=128,
            ),
        },
        options={
            "num_frames": 24,
            "width": 128,
            "height": 128,
            "clean_caption": False,
            "max_sequence_length": 16,
        },
        call=_with_tiling,
        note="Its VAE decodes only in its own tiles, which omni turns on.",
    ),
]
