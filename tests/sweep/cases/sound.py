"""The pipelines that make only sound."""

from string import ascii_lowercase

import numpy as np
import torch
import transformers

from omni_core.api import Audio
from omni_core.testing.seeded import t5_encoder
from sweep import text
from sweep.case import Case
from sweep.parts import DECODER, ENCODER, Part
from sweep.rescaled import audible

RATE = 4000
_SECONDS = 0.256


def recording(seed=0, seconds=_SECONDS):
    """Returns stereo noise at the models' own rate."""
    shape = (2, round(seconds * RATE))
    waveform = np.random.default_rng(seed).uniform(-0.8, 0.8, shape).astype(np.float32)
    return Audio(sample=0, waveform=waveform, sample_rate=RATE)


def _tensor(seed=0):
    return torch.from_numpy(recording(seed).waveform)


def _roberta_tokenizer():
    """AudioLDM 2 tells a prompt from a transcription by the class of its tokenizer."""
    words = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "Ġ", *ascii_lowercase]
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.RobertaTokenizer(vocabulary, merges=[], model_max_length=48)


_OOBLECK = Part(
    "AutoencoderOobleck",
    encoder_hidden_size=8,
    downsampling_ratios=[4, 8],
    channel_multiples=[1, 2],
    decoder_channels=4,
    decoder_input_channels=4,
    sampling_rate=RATE,
)
_FLOW = Part("FlowMatchEulerDiscreteScheduler", num_train_timesteps=1)
_ACE_BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_CLAP_TEXT = {**ENCODER, "projection_dim": 32}
_CLAP = Part(
    "ClapModel",
    text_config=_CLAP_TEXT,
    audio_config={
        "spec_size": 8,
        "window_size": 4,
        "num_mel_bins": 8,
        "depths": [1, 1],
        "num_attention_heads": [1, 1],
        "hidden_size": 8,
        "patch_embeds_hidden_size": 4,
        "patch_size": 2,
        "patch_stride": 2,
    },
    projection_dim=32,
)
_T5GEMMA = {**DECODER, "layer_types": ["full_attention"] * 2}

AUDIOLDM = Case(
    "AudioLDMPipeline",
    {
        "vae": Part("AutoencoderKL", in_channels=1, out_channels=1),
        "text_encoder": Part("ClapTextModelWithProjection", **_CLAP_TEXT),
        "feature_extractor": None,
        "unet": Part(
            "UNet2DConditionModel",
            cross_attention_dim=(8, 16),
            class_embed_type="simple_projection",
            projection_class_embeddings_input_dim=32,
            class_embeddings_concat=True,
        ),
        "vocoder": Part(
            "SpeechT5HifiGan",
            model_in_dim=16,
            sampling_rate=RATE,
            upsample_initial_channel=16,
            upsample_rates=[4, 4],
            upsample_kernel_sizes=[8, 8],
            resblock_kernel_sizes=[3],
            resblock_dilation_sizes=[[1]],
            normalize_before=False,
        ),
    },
    options={"audio_length_in_s": _SECONDS},
)
STABLE_AUDIO_3 = Case(
    "StableAudio3Pipeline",
    {
        "vae": audible(
            Part(
                "AutoencoderSAME",
                patch_size=8,
                encoder_channels=8,
                encoder_c_mults=(2,),
                encoder_strides=(4,),
                encoder_transformer_depths=(1,),
                latent_dim=8,
                dim_heads=4,
                use_differential_attention=False,
                sampling_rate=RATE,
            )
        ),
        "text_encoder": Part(
            "T5GemmaEncoderModel",
            encoder=_T5GEMMA,
            decoder=_T5GEMMA,
            is_encoder_decoder=False,
            vocab_size=64,
        ),
        "duration_embedder": Part("StableAudio3DurationEmbedder", output_dim=32, fourier_dim=16),
        "transformer": Part(
            "StableAudio3DiTModel",
            io_channels=8,
            embed_dim=32,
            depth=1,
            num_heads=2,
            cond_token_dim=32,
            global_cond_dim=32,
            local_add_cond_dim=9,
            timestep_features_dim=16,
            num_memory_tokens=2,
        ),
        "scheduler": _FLOW,
    },
    options={"duration": _SECONDS},
)
FROM_SOUND = STABLE_AUDIO_3.variant(
    "StableAudio3AudioToAudioPipeline",
    input=recording(),
    input_name="audio",
    options={"duration": None, "init_noise_level": 0.6},
    stock={"audio": _tensor()[None], "duration": _SECONDS},
)

CASES = [
    AUDIOLDM,
    Case("MusicLDMPipeline", None, refused="it misreads what CLAP returns in transformers 5"),
    AUDIOLDM.variant(
        "AudioLDM2Pipeline",
        parts={
            "text_encoder": _CLAP,
            "tokenizer": _roberta_tokenizer,
            "tokenizer_2": lambda: t5_encoder()[1],
            "feature_extractor": Part("ClapFeatureExtractor"),
            "projection_model": Part(
                "AudioLDM2ProjectionModel",
                text_encoder_dim=32,
                text_encoder_1_dim=32,
                langauge_model_dim=16,
            ),
            "language_model": Part(
                "GPT2LMHeadModel", n_embd=16, n_head=2, n_layer=1, **text.TOKENS
            ),
            "unet": Part(
                "AudioLDM2UNet2DConditionModel",
                block_out_channels=(8, 16),
                layers_per_block=1,
                norm_num_groups=2,
                attention_head_dim=2,
                sample_size=4,
                down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
                up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
                cross_attention_dim=([None, 16, 32], [None, 16, 32]),
            ),
        },
        options={"max_new_tokens": 4},
    ),
    Case(
        "DanceDiffusionPipeline",
        {
            "unet": Part("UNet1DModel", sample_size=512, sample_rate=RATE, extra_in_channels=64),
            "scheduler": Part("IPNDMScheduler"),
        },
        options={"audio_length_in_s": 0.128},
    ),
    Case(
        "StableAudioPipeline",
        {
            "vae": audible(_OOBLECK),
            "projection_model": Part(
                "StableAudioProjectionModel",
                text_encoder_dim=32,
                conditioning_dim=16,
                min_value=0,
                max_value=32,
            ),
            "transformer": Part(
                "StableAudioDiTModel",
                sample_size=64,
                in_channels=4,
                out_channels=4,
                num_layers=1,
                attention_head_dim=8,
                num_attention_heads=2,
                num_key_value_attention_heads=2,
                cross_attention_dim=16,
                time_proj_dim=8,
                global_states_input_dim=32,
                cross_attention_input_dim=16,
            ),
            "scheduler": Part("EDMDPMSolverMultistepScheduler", sigma_max=2.0),
        },
        input=recording(),
        input_name="initial_audio_waveforms",
        stock={
            "initial_audio_waveforms": _tensor()[None],
            "initial_audio_sampling_rate": RATE,
            "audio_end_in_s": _SECONDS,
        },
    ),
    STABLE_AUDIO_3,
    FROM_SOUND,
    FROM_SOUND.variant(
        "StableAudio3InpaintPipeline",
        options={"init_noise_level": None, "mask_start_seconds": 0.05, "mask_end_seconds": 0.15},
    ),
    Case(
        "AceStepPipeline",
        {
            "vae": audible(_OOBLECK.but(downsampling_ratios=[16, 32])),
            "text_encoder": Part("Qwen3Model"),
            "transformer": Part(
                "AceStepTransformer1DModel",
                **_ACE_BLOCKS,
                num_hidden_layers=2,
                in_channels=12,
                audio_acoustic_hidden_dim=4,
            ),
            "condition_encoder": Part(
                "AceStepConditionEncoder",
                **_ACE_BLOCKS,
                text_hidden_dim=32,
                timbre_hidden_dim=4,
                num_lyric_encoder_hidden_layers=1,
                num_timbre_encoder_hidden_layers=1,
            ),
            "scheduler": _FLOW,
        },
        input=recording(),
        input_name="src_audio",
        options={
            "lyrics": "two blue dogs",
            "task_type": "repaint",
            "repainting_start": 0.13,
            "reference_audio": recording(1),
        },
        stock={"src_audio": _tensor(), "reference_audio": _tensor(1), "audio_duration": _SECONDS},
    ),
    Case(
        "LongCatAudioDiTPipeline",
        {
            "vae": Part(
                "LongCatAudioDiTVae",
                channels=8,
                c_mults=[1, 2],
                strides=[4, 8],
                latent_dim=8,
                encoder_latent_dim=16,
                downsampling_ratio=32,
                sample_rate=RATE,
            ),
            "transformer": Part(
                "LongCatAudioDiTTransformer",
                dit_dim=32,
                dit_depth=1,
                dit_heads=2,
                dit_text_dim=32,
                latent_dim=8,
            ),
            "scheduler": Part("FlowMatchEulerDiscreteScheduler", invert_sigmas=True),
        },
        options={"audio_duration_s": _SECONDS},
    ),
]
