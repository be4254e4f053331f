"""Tiny stock pipelines whose denoisers have enough blocks to skip or to stream some."""

import diffusers
import transformers

from support import models

_T5 = {"vocab_size": 8, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def flux_pipeline():
    clip = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    vae = models.image_vae()
    vae.register_to_config(shift_factor=0.1)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=models.tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)).eval(),
        tokenizer_2=models.tokenizer(),
        transformer=models.shaken(transformer),
    )


def wan_transformer(kind="WanTransformer3DModel", **changes):
    config = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "ffn_dim": 32}
    config |= {"num_layers": 3, "rope_max_seq_len": 32}
    return models.shaken(getattr(diffusers, kind)(**config | changes))


def wan21_pipeline(**second):
    return diffusers.WanPipeline(
        tokenizer=models.tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)).eval(),
        transformer=wan_transformer(),
        vae=models.video_vae(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **second,
    )


def wan22_pipeline():
    """Each transformer runs about half of the steps."""
    return wan21_pipeline(transformer_2=wan_transformer(), boundary_ratio=0.7)
