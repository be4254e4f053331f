"""Stock diffusers classes with tiny configurations and seeded weights."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def shaken(model):
    """Norms start as the identity and biases as zero, which would hide a dropped one."""
    for parameter in model.parameters():
        if parameter.squeeze().dim() <= 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def unet(**changes):
    config = {
        "sample_size": 16,
        "block_out_channels": (32, 64),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 8,
    }
    return shaken(diffusers.UNet2DModel(**config | changes))


def conditional_unet():
    return shaken(
        diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(32, 64),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=32,
            norm_num_groups=8,
        )
    )


def image_vae():
    return shaken(
        diffusers.AutoencoderKL(
            block_out_channels=(16, 16, 32),
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            norm_num_groups=8,
        )
    )


def video_vae(kind="AutoencoderKLWan", **changes):
    config = {"base_dim": 12, "z_dim": 16, "num_res_blocks": 1}
    return shaken(getattr(diffusers, kind)(**config | changes))


def wan_transformer():
    return shaken(
        diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            text_dim=32,
            ffn_dim=32,
            num_layers=2,
            rope_max_seq_len=32,
        )
    )


def tokenizer():
    words = {"<pad>": 0, "<unk>": 1, "a": 2, "red": 3, "cat": 4, "dog": 5}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", model_max_length=16
    )


def ddpm_pipeline():
    return diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())


def stable_diffusion_pipeline():
    config = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    return diffusers.StableDiffusionPipeline(
        vae=image_vae(),
        text_encoder=transformers.CLIPTextModel(config).eval(),
        tokenizer=tokenizer(),
        unet=conditional_unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def wan_pipeline():
    config = transformers.UMT5Config(
        vocab_size=8, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(config).eval(),
        transformer=wan_transformer(),
        vae=video_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def dit_pipeline():
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=4,
        out_channels=8,
        num_layers=1,
        sample_size=8,
    )
    return diffusers.DiTPipeline(transformer.eval(), image_vae(), diffusers.DDIMScheduler())


def stable_audio_pipeline():
    config = transformers.T5Config(
        vocab_size=8, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    vae = diffusers.AutoencoderOobleck(
        encoder_hidden_size=12,
        downsampling_ratios=[2, 2],
        decoder_channels=3,
        decoder_input_channels=6,
        channel_multiples=[2, 4],
        sampling_rate=8000,
    )
    transformer = diffusers.StableAudioDiTModel(
        sample_size=64,
        in_channels=6,
        out_channels=6,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        num_key_value_attention_heads=2,
        cross_attention_dim=16,
        time_proj_dim=8,
        global_states_input_dim=32,
        cross_attention_input_dim=16,
    )
    return diffusers.StableAudioPipeline(
        vae=vae.eval(),
        text_encoder=transformers.T5EncoderModel(config).eval(),
        projection_model=diffusers.StableAudioProjectionModel(32, 16, 0, 32).eval(),
        tokenizer=tokenizer(),
        transformer=transformer.eval(),
        scheduler=diffusers.EDMDPMSolverMultistepScheduler(),
    )
