"""Tiny diffusers transformers. Each function returns a model, and a function that runs it."""

import diffusers
import torch

from support import models

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def wan(timestep_by_token=False):
    video, text = torch.randn(2, 16, 2, 4, 6), torch.randn(2, 7, 32)
    timestep = torch.randint(1000, (2, 12) if timestep_by_token else (2,))
    return models.wan_transformer(), lambda model: model(video, timestep, text).sample


def flux(kind="Flux"):
    sizes = {"in_channels": 8, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 12}
    inputs = {"hidden_states": torch.randn(2, 9, 8), "encoder_hidden_states": torch.randn(2, 5, 12)}
    inputs |= {"img_ids": torch.rand(9, 3) * 9, "txt_ids": torch.rand(5, 3) * 9}
    if kind == "Flux":
        sizes["pooled_projection_dim"], inputs["pooled_projections"] = 4, torch.randn(2, 4)
    make = getattr(diffusers, f"{kind}Transformer2DModel")
    model = models.shaken(make(**HEADS, **sizes, axes_dims_rope=(4, 6, 6)))
    return model, lambda model: model(**inputs, timestep=torch.tensor([0.3, 0.7])).sample


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, in_channels=8, num_layers=1, joint_attention_dim=12, axes_dims_rope=(4, 6, 6)
    )
    keep = torch.arange(5) < torch.tensor([[5], [2]])
    inputs = torch.randn(2, 6, 8), torch.randn(2, 5, 12), keep, torch.tensor([0.3, 0.7])
    return models.shaken(model), lambda model: model(*inputs, [[(1, 2, 3)]] * 2).sample


def z_image():
    layers = {"n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    model = diffusers.ZImageTransformer2DModel(
        **layers, in_channels=4, dim=32, cap_feat_dim=12, axes_dims=[4, 6, 6]
    )
    for token in (model.x_pad_token, model.cap_pad_token):
        token.data.normal_()
    images, captions = list(torch.randn(2, 4, 1, 6, 4)), [torch.randn(5, 12), torch.randn(40, 12)]
    time = torch.tensor([0.3, 0.7])
    return models.shaken(model), lambda model: torch.stack(model(images, time, captions).sample)


def h3():
    model = diffusers.MiniMaxH3Transformer3DModel(
        **HEADS,
        **dict.fromkeys(["hidden_size", "ffn_dim", "time_embed_hidden_dim", "time_embed_dim"], 24),
        **dict.fromkeys(["in_channels", "audio_in_channels", "text_dim"], 4),
        num_layers=2,
        num_refiner_layers=1,
        rope_freq_dim=2,
    )
    tags = torch.tensor([1] * 3 + [2] * 2 + [0] * 6)
    rows = torch.randn(1, 6, 16), torch.randn(1, 2, 4), torch.randn(1, 3, 4)
    layout = torch.tensor([0.3, 0.7]), tags // 2, tags, torch.rand(11, 3) * 9
    indices = [(tags == tag).nonzero()[:, 0] for tag in (0, 2, 1)]
    return models.shaken(model), lambda model: model(*rows, *layout, *indices)[0]


def h3_vae():
    model = diffusers.AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 6,
        norm_num_groups=2,
        decoder_num_layers=2,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=16,
    )
    latents = torch.randn(1, 24, 7, 2, 3)
    return models.shaken(model), lambda model: model.decode(latents).sample


def qwen_image_edit():
    """Its input picture's tokens are modulated for a timestep of zero."""
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS,
        in_channels=8,
        num_layers=1,
        joint_attention_dim=12,
        axes_dims_rope=(4, 6, 6),
        zero_cond_t=True,
    )
    inputs = torch.randn(2, 10, 8), torch.randn(2, 5, 12), None, torch.tensor([0.3, 0.7])
    return models.shaken(model), lambda model: model(*inputs, [[(1, 2, 3), (1, 2, 2)]] * 2).sample


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **HEADS,
        sample_size=8,
        in_channels=4,
        num_layers=2,
        joint_attention_dim=12,
        caption_projection_dim=32,
        pooled_projection_dim=4,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    inputs = torch.randn(2, 4, 4, 6), torch.randn(2, 5, 12), torch.randn(2, 4), torch.ones(2)
    return models.shaken(model), lambda model: model(*inputs).sample


def unet(use_linear_projection=False):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=12,
        attention_head_dim=2,
        use_linear_projection=use_linear_projection,
    )
    inputs = torch.randn(2, 4, 4, 6), 10, torch.randn(2, 5, 12)
    keep = torch.arange(5) < torch.tensor([[5], [2]])
    return models.shaken(model), lambda model: model(*inputs, encoder_attention_mask=keep).sample
