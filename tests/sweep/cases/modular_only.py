"""The modular pipelines that have no classic counterpart."""

from functools import partial

import numpy as np
import transformers
from torch.nn.attention.flex_attention import create_block_mask

from sweep import text
from sweep.case import clip, picture
from sweep.cases.flux import VAE_2
from sweep.modular import ModularCase
from sweep.parts import DECODER, QWEN3_VL, QWEN_VL_TEXT, Part, with_layers

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
EULER = Part("FlowMatchEulerDiscreteScheduler")
QWEN_PROCESSOR = partial(text.qwen_processor, "Qwen3VLProcessor", 16)


def without_upsampler(folder):
    """A seeded language model would write no usable prompt, so a stand-in keeps the request's."""
    name = f"diffusers.modular_pipelines.{folder}.prompt_upsampler.upsample_prompt"
    return {
        "patches": {name: lambda *_, request, **__: request},
        "note": "It was run with a stand-in for its prompt upsampler.",
    }


FLUX_3_TRANSFORMER = Part(
    "Flux3Transformer2DModel",
    **HEADS,
    in_channels=16,
    cond_in_channels=16,
    num_single_layers=1,
    joint_attention_dim=64,
    axes_dims_rope=(4, 4, 4, 4),
)
FLUX_3 = ModularCase(
    "Flux3ModularPipeline",
    {
        "text_encoder": Part("Qwen3VLForConditionalGeneration"),
        "tokenizer": QWEN_PROCESSOR,
        "vae": VAE_2,
        "transformer": FLUX_3_TRANSFORMER,
    },
    options={"text_encoder_out_layers": (1, 2)},
    **without_upsampler("flux3"),
)

H3_BLOCKS = {
    **HEADS,
    **dict.fromkeys(("hidden_size", "ffn_dim", "time_embed_hidden_dim", "time_embed_dim"), 32),
    "num_refiner_layers": 1,
    "text_dim": 8,
    "rope_freq_dim": 2,
}
H3_VAE = {
    "block_out_channels": (8,) * 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "spatial_downsample_factors": (2, 2, 2, 2),
    "temporal_downsample_factors": (2, 2, 1, 1),
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": 1,
    "decoder_attention_head_dim": 48,
}
H3_TEXT = {
    "text_encoder": Part("Qwen3VLForConditionalGeneration", **with_layers(QWEN3_VL, 51)),
    "tokenizer": text.chat_tokenizer,
    "processor": QWEN_PROCESSOR,
    "scheduler": Part("MiniMaxH3Scheduler"),
}
H3_DENOISER = {
    "transformer": Part("MiniMaxH3Transformer3DModel", **H3_BLOCKS),
    "audio_scheduler": Part("MiniMaxH3Scheduler"),
}
H3 = ModularCase(
    "MiniMaxH3ModularPipeline",
    {
        **H3_TEXT,
        **H3_DENOISER,
        "vae": Part("AutoencoderKLMiniMaxH3", **H3_VAE),
        "audio_vae": Part(
            "AutoencoderKLMiniMaxH3Audio",
            encoder_dim=2,
            encoder_rates=(20, 40),
            latent_dim=32,
            decoder_dim=4,
            decoder_rates=(2, 400),
            decoder_kernel_sizes=(4, 800),
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),),
            latents_mean=[0.0] * 32,
            latents_std=[1.0] * 32,
        ),
    },
    options={"width": 32, "num_frames": 124},
)

ANIMATE = ModularCase(
    "WanAnimate2ModularPipeline",
    {
        "text_encoder": Part("UMT5EncoderModel"),
        "tokenizer": text.tokenizer,
        "image_encoder": Part("CLIPVisionModel", hidden_size=1280, image_size=224, patch_size=56),
        "vae": Part("AutoencoderKLWan"),
        "scheduler": EULER,
        "transformer": Part(
            "WanAnimate2Transformer3DModel",
            text_len=16,
            dim=24,
            ffn_dim=32,
            text_dim=32,
            num_heads=2,
            num_layers=1,
        ),
    },
    input=picture(),
    options={"driving_video": clip(5), "segment_frame_length": 5, "max_sequence_length": 16},
    patches={
        "diffusers.models.transformers.transformer_wan_animate_2.create_block_mask": (
            lambda *args, _compile, **options: create_block_mask(*args, **options)  # It is slow.
        )
    },
)

_AUDIO_MARKS = {
    "audio_token": "<image>",
    "audio_bos_token": "<|vision_start|>",
    "audio_eos_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<s>",
    "vision_eos_token": "</s>",
}


def omni_processor():
    template = text.CHAT_TEMPLATE.replace("<|image_pad|>", _AUDIO_MARKS["audio_token"])
    return transformers.Qwen2_5OmniProcessor(
        transformers.Qwen2VLImageProcessor(),
        transformers.Qwen2VLVideoProcessor(),
        transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=3),
        text.chat_tokenizer(extra_special_tokens=_AUDIO_MARKS),
        chat_template=template,
    )


SPEECH_TRANSFORMER = Part(
    "KandinskyS2VTransformer3DModel",
    **dict.fromkeys(("in_text_dim", "in_text_dim2", "in_audio_dim", "model_dim", "ff_dim"), 32),
    **dict.fromkeys(("num_text_blocks", "num_audio_blocks", "num_visual_blocks"), 1),
    time_dim=16,
    frame_buckets=(1, 2, 4),
    axes_dims=(4, 6, 6),
    audio_inject_layers=(0,),
)
SPEECH = ModularCase(
    "KandinskyS2VModularPipeline",
    {
        "text_encoder": Part(
            "Qwen2_5OmniThinkerForConditionalGeneration",
            text_config=QWEN_VL_TEXT,
            audio_config={
                "num_mel_bins": 8,
                "encoder_layers": 1,
                "encoder_attention_heads": 2,
                "encoder_ffn_dim": 8,
                "d_model": 8,
                "output_dim": 32,
            },
            vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2},
            audio_token_index=text.IDS["<image>"],
            audio_start_token_id=text.IDS["<|vision_start|>"],
            audio_end_token_id=text.IDS["<|vision_end|>"],
            vision_start_token_id=text.IDS["<s>"],
        ),
        "tokenizer": omni_processor,
        "text_encoder_2": Part("CLIPTextModel"),
        "tokenizer_2": text.tokenizer,
        "vae": Part(
            "AutoencoderKLHunyuanVideo",
            block_out_channels=(4,) * 4,
            layers_per_block=1,
            norm_num_groups=2,
        ),
        "transformer": SPEECH_TRANSFORMER,
        "scheduler": EULER,
    },
    input=picture(size=(64, 64)),
    options={
        "width": 64,
        "height": 64,
        "num_latent_frames": 7,
        "audio": np.sin(np.linspace(0, 100, 16000, dtype=np.float32) ** 2) / 2,
    },
    note="`audio` is an array at 16 kHz, so only Python can call it. Its video is silent.",
)
_MUSIC_TOKENS = {
    f"diffusers.modular_pipelines.minimax_music3.encoders._{name}": value
    for name, value in {
        "AUDIO_END_TOKEN_ID": 40,
        "AUDIO_CFG_TOKEN_ID": 41,
        "AUDIO_CODE_OFFSET": 42,
        "SEMANTIC_VOCAB_SIZE": 200,
    }.items()
}

CASES = [
    ModularCase(
        "AnimaModularPipeline",
        {
            "text_encoder": Part("Qwen3Model"),
            "tokenizer": text.chat_tokenizer,
            "t5_tokenizer": text.tokenizer,
            "vae": Part("AutoencoderKLQwenImage"),
            "scheduler": EULER,
            "text_conditioner": Part(
                "AnimaTextConditioner",
                **dict.fromkeys(("source_dim", "target_dim", "model_dim"), 32),
                num_layers=1,
                num_attention_heads=2,
                target_vocab_size=64,
                min_sequence_length=16,
            ),
            "transformer": Part(
                "CosmosTransformer3DModel", **HEADS, text_embed_dim=32, adaln_lora_dim=4
            ),
        },
    ),
    FLUX_3,
    FLUX_3.variant(
        "Flux3DistilledModularPipeline",
        parts={"transformer": FLUX_3_TRANSFORMER.but(flow_map=True)},
    ),
    H3,
    H3.variant("PikaH3FlexModularPipeline", parts={"denoising_step_list": [1000, 500, 0]}),
    ModularCase(
        "MiniMaxH3ImageModularPipeline",
        {
            **H3_TEXT,
            "vae": Part("AutoencoderKLMiniMaxH3Image", **H3_VAE),
            "transformer": Part("MiniMaxH3ImageTransformer2DModel", **H3_BLOCKS, num_pdd_heads=2),
            "sample_sigmas": [1.0, 0.5, 0.0],
        },
        options={"width": 64, "min_generation_area": 1024},
    ),
    ModularCase(
        "PH3ImageModularPipeline",
        {
            **H3_TEXT,
            **H3_DENOISER,
            "text_encoder": Part("Qwen3VLForConditionalGeneration"),
            "text_connector": Part(
                "PH3ImageTextConnector",
                hidden_state_indices=(1, 2),
                text_hidden_size=32,
                out_channels=8,
            ),
            "vae": Part("AutoencoderKLPH3Image", **H3_VAE),
        },
        options={"width": 64, "sigmas": [1.0, 0.5, 0.0]},
        **without_upsampler("p_h3_image"),
    ),
    ModularCase(
        "MiniMaxMusic3ModularPipeline",
        {
            "tokenizer": text.chat_tokenizer,
            "language_model": Part("Qwen3ForCausalLM", vocab_size=242),
            "rvq_depth_decoder": Part(
                "MiniMaxMusic3RVQDepthDecoder",
                hidden_size=32,
                num_layers=1,
                num_attention_heads=2,
                intermediate_size=32,
                audio_vocab_size=64,
                num_codebooks=2,
            ),
            "condition_encoder": Part(
                "MiniMaxMusic3ConditionEncoder",
                condition_hidden_dim=32,
                num_condition_layers=2,
                out_dim=16,
            ),
            "transformer": Part(
                "MiniMaxMusic3Transformer1DModel",
                **HEADS,
                in_channels=8,
                condition_dim=16,
                ff_inner_dim=32,
                rotary_dim=8,
            ),
            "scheduler": Part(
                "FlowMatchEulerDiscreteScheduler", num_train_timesteps=1, invert_sigmas=True
            ),
            "vocoder": Part(
                "MiniMaxMusic3Vocoder",
                latent_channels=8,
                decoder_input_dim=8,
                decoder_hidden_dim=32,
            ),
        },
        options={"lyrics": "deep snow", "audio_duration": 0.6},
        patches=_MUSIC_TOKENS,
    ),
    ModularCase(
        "PAN2ModularPipeline",
        {
            "text_encoder": Part(
                "Qwen3_5TextModel",
                **{**DECODER, "num_hidden_layers": 4},
                layer_types=["full_attention"] * 4,
            ),
            "tokenizer": text.chat_tokenizer,
            "vae": Part("AutoencoderKLWan"),
            "scheduler": EULER,
            "transformer": Part(
                "PAN2Transformer3DModel",
                **HEADS,
                in_channels=33,
                out_channels=16,
                num_refiner_layers=1,
                text_embed_dim=32,
                rope_axes_dim=(4, 6, 6),
            ),
            "enable_safety_checker": False,
        },
        options={"num_frames": 5},
        note="It was run without its guardrail.",
    ),
    ANIMATE,
    ANIMATE.variant("WanAnimate2DistilledModularPipeline"),
    SPEECH,
    SPEECH.variant(
        "KandinskyS2VDistilledModularPipeline",
        parts={
            "transformer": SPEECH_TRANSFORMER.but(out_visual_dim=32),
            "scheduler": Part("PiflowScheduler", n_grid=2),
        },
    ),
]
