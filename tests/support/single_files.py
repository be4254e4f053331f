"""Saves seeded pipelines as single files, under their makers' names.

The names are restated here, as stand-ins for published files. Tests check them by having diffusers'
`from_single_file` read each file.
"""

import re

import diffusers
import numpy as np
import torch
from safetensors.torch import save_file

from omni_core.families.stable_diffusion import seeded as stable_diffusion
from omni_core.testing import seeded

DENOISER = "model.diffusion_model."
PROMPT = "a red cat"
STILL = {"width": 64, "height": 64, "num_inference_steps": 2}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
WAN = {
    "condition_embedder.time_proj": "time_projection.1",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_([qkv])": r"\1",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "net.0.proj": "0",
    "net.2": "2",
    "norm2": "norm3",
}


def sd15(size):
    """It has the real one's blocks, since diffusers' converter goes by their numbers."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16, 16, 16),
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=seeded.TEXT_WIDTH,
    )
    scheduler = diffusers.PNDMScheduler(
        beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
    )
    return diffusers.StableDiffusionPipeline(
        **seeded.numbered_encoders(seeded.clip_encoder()),
        vae=seeded.image_vae(size),
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def with_unlike_encoders(build):
    """diffusers tells a file's two CLIP encoders apart only by their widths."""

    def rebuilt(size):
        pipeline = build(size)
        first, second = pipeline.text_encoder, pipeline.text_encoder_2
        total = first.config.hidden_size + second.config.hidden_size
        for name, encoder, width in (("", first, 8), ("_2", second, total - 8)):
            config = encoder.config
            config.projection_dim += (width - config.hidden_size) * (build is not _SDXL)
            config.hidden_size = width
            if build is _SDXL:  # OpenCLIP's projection is square, as diffusers assumes.
                config.projection_dim = width
            setattr(pipeline, f"text_encoder{name}", type(encoder)(config))
        if build is _SDXL:
            changes = {"projection_class_embeddings_input_dim": 6 * 8 + total - 8}
            pipeline.unet = type(pipeline.unet).from_config(dict(pipeline.unet.config) | changes)
        return pipeline

    return rebuilt


_SDXL = stable_diffusion.sdxl
sdxl = with_unlike_encoders(_SDXL)
sd3 = with_unlike_encoders(stable_diffusion.sd3)


def renamed(state, rules, prefix=""):
    tensors = {}
    for name, tensor in state.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        tensors[prefix + name] = tensor
    return tensors


def stacked(state, parts, whole):
    """The tensors with some neighbouring layers joined into one, as in a fused `qkv`."""
    tensors = {}
    for name, tensor in state.items():
        if parts[0] in name:
            pieces = [state[name.replace(parts[0], part)] for part in parts]
            tensors[name.replace(parts[0], whole)] = torch.cat(pieces)
        elif not any(part in name and name.replace(part, parts[0]) in state for part in parts):
            tensors[name] = tensor
    return tensors


def ldm_unet(model, prefix=DENOISER):
    """A UNet, or a ControlNet, under the names of latent diffusion."""
    per_block = model.config.layers_per_block + 1

    def block(match):
        side, level, kind, index = match[1], int(match[2]), match[3], int(match[4])
        first = per_block * level + (side == "down")
        blocks = "input_blocks" if side == "down" else "output_blocks"
        if kind == "downsamplers":
            return f"{blocks}.{first + per_block - 1}.0.op"
        if kind == "upsamplers":
            place = 2 if hasattr(model.up_blocks[level], "attentions") else 1
            return f"{blocks}.{first + per_block - 1}.{place}.conv"
        return f"{blocks}.{first + index}.{int(kind == 'attentions')}"

    rules = {
        rf"(?<=resnets\.\d\.)({'|'.join(_RESNET)})": lambda match: _RESNET[match[1]],
        r"^(down|up)_blocks\.(\d)\.(\w+)\.(\d)(\.conv(?=\.))?": block,
        r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
        r"^time_embedding\.linear_(\d)": lambda match: f"time_embed.{2 * int(match[1]) - 2}",
        r"^add_embedding\.linear_(\d)": lambda match: f"label_emb.0.{2 * int(match[1]) - 2}",
        "^conv_in": "input_blocks.0.0",
        "^conv_norm_out": "out.0",
        "^conv_out": "out.2",
        r"^controlnet_down_blocks\.(\d+)": r"zero_convs.\1.0",
        "^controlnet_mid_block": "middle_block_out.0",
        r"^controlnet_cond_embedding\.conv_in": "input_hint_block.0",
        r"^controlnet_cond_embedding\.conv_out": "input_hint_block.14",
        r"^controlnet_cond\w+\.blocks\.(\d)": lambda m: f"input_hint_block.{2 * int(m[1]) + 2}",
    }
    return renamed(model.state_dict(), rules, prefix)


def ldm_vae(model, prefix="first_stage_model."):
    last = len(model.config.block_out_channels) - 1
    rules = {
        r"up_blocks\.(\d)": lambda match: f"up.{last - int(match[1])}",
        "down_blocks": "down",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        "resnets": "block",
        r"samplers\.0": "sample",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        r"to_out\.0": "proj_out",
        "to_([qkv])": r"\1",
    }
    tensors = renamed(model.state_dict(), rules, prefix)
    return {name: t[..., None, None] if t.ndim == 2 else t for name, t in tensors.items()}


def clip(model, prefix):
    tensors = renamed(model.state_dict(), {"^(?!text_)": "text_model."}, prefix)
    return tensors | {f"{prefix}text_model.embeddings.position_ids": torch.arange(77)[None]}


def open_clip(model, prefix):
    state = stacked(model.state_dict(), ["q_proj.", "k_proj.", "v_proj."], "in_proj_")
    rules = {
        r"^text_model\.": "",
        "embeddings.position_embedding.weight": "positional_embedding",
        r"^embeddings\.": "",
        "final_layer_norm": "ln_final",
        "encoder.layers": "transformer.resblocks",
        "layer_norm": "ln_",
        "fc1": "c_fc",
        "fc2": "c_proj",
        "self_attn": "attn",
        "text_projection.weight": "text_projection",
    }
    tensors = renamed(state, rules, prefix) | {f"{prefix}logit_scale": torch.tensor(4.6)}
    if (projection := f"{prefix}text_projection") in tensors:
        tensors[projection] = tensors[projection].T
    return tensors


def _joint_state(model):
    state = dict(model.state_dict())
    for name in ("norm_out.linear.weight", "norm_out.linear.bias"):
        state[name] = torch.cat(state[name].chunk(2)[::-1])
    state = stacked(state, ["to_q.", "to_k.", "to_v."], "qkv.")
    return stacked(state, ["add_q_proj.", "add_k_proj.", "add_v_proj."], "add_qkv.")


DOUBLE_BLOCK_ATTENTION = {
    r"attn\.add_qkv": "txt_attn.qkv",
    r"attn\.to_add_out": "txt_attn.proj",
    r"attn\.norm_added_": "txt_attn.norm.norm_",
    r"\.attn\.norm_": ".img_attn.norm.norm_",
    r"\.attn\.": ".img_attn.",
    r"to_out\.0": "proj",
    r"norm_q\.weight": "query_norm.scale",
    r"norm_k\.weight": "key_norm.scale",
}
"""The makers' names for the attention of both generations of Flux."""


def flux_transformer(model, prefix=""):
    state = _joint_state(model)
    for name in [name for name in state if "proj_mlp" in name]:
        qkv = state.pop(name.replace("proj_mlp", "attn.qkv"))
        state[name.replace("proj_mlp", "linear1")] = torch.cat([qkv, state.pop(name)])
    rules = {
        r"^single_transformer_blocks(\.\d+)\.norm\.linear": r"single_blocks\1.modulation.lin",
        r"^single_transformer_blocks(\.\d+)\.proj_out": r"single_blocks\1.linear2",
        r"^single_transformer_blocks(\.\d+)\.attn": r"single_blocks\1.norm",
        "^single_transformer_blocks": "single_blocks",
        "^transformer_blocks": "double_blocks",
        r"norm1\.linear": "img_mod.lin",
        r"norm1_context\.linear": "txt_mod.lin",
        **DOUBLE_BLOCK_ATTENTION,
        r"ff\.net": "img_mlp",
        r"ff_context\.net": "txt_mlp",
        r"mlp\.0\.proj": "mlp.0",
        r"time_text_embed\.timestep_embedder": "time_in",
        r"time_text_embed\.text_embedder": "vector_in",
        r"time_text_embed\.guidance_embedder": "guidance_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        "^context_embedder": "txt_in",
        "^x_embedder": "img_in",
        "^proj_out": "final_layer.linear",
        r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    }
    return renamed(state, rules, prefix)


def sd3_transformer(model, prefix=DENOISER):
    rules = {
        "^transformer_blocks": "joint_blocks",
        r"norm1\.linear": "x_block.adaLN_modulation.1",
        r"norm1_context\.linear": "context_block.adaLN_modulation.1",
        r"attn\.add_qkv": "context_block.attn.qkv",
        r"attn\.to_add_out": "context_block.attn.proj",
        r"attn\.norm_added_": "context_block.attn.ln_",
        r"(?<=\d)\.attn": ".x_block.attn",
        r"norm_([qk])\.": r"ln_\1.",
        r"to_out\.0": "proj",
        r"ff\.net": "x_block.mlp",
        r"ff_context\.net": "context_block.mlp",
        r"mlp\.0\.proj": "mlp.fc1",
        r"mlp\.2": "mlp.fc2",
        r"time_text_embed\.timestep_embedder": "t_embedder",
        r"time_text_embed\.text_embedder": "y_embedder",
        "linear_1": "mlp.0",
        "linear_2": "mlp.2",
        r"^pos_embed\.pos_embed": "pos_embed",
        r"^pos_embed\.proj": "x_embedder.proj",
        "^proj_out": "final_layer.linear",
        r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    }
    return renamed(_joint_state(model), rules, prefix)


def whole_file(pipeline):
    """The tensors of a file that has all of a pipeline's models."""
    name = type(pipeline).__name__
    if name == "StableDiffusion3Pipeline":
        first = clip(pipeline.text_encoder, "text_encoders.clip_l.transformer.")
        del first["text_encoders.clip_l.transformer.text_projection.weight"]
        tensors = first | clip(pipeline.text_encoder_2, "text_encoders.clip_g.transformer.")
        t5 = renamed(pipeline.text_encoder_3.state_dict(), {}, "text_encoders.t5xxl.transformer.")
        return tensors | t5 | sd3_transformer(pipeline.transformer) | ldm_vae(pipeline.vae)
    if name == "FluxPipeline":
        tensors = clip(pipeline.text_encoder, "text_encoders.clip_l.transformer.")
        t5 = renamed(pipeline.text_encoder_2.state_dict(), {}, "text_encoders.t5xxl.transformer.")
        denoiser = flux_transformer(pipeline.transformer, DENOISER)
        return tensors | t5 | denoiser | ldm_vae(pipeline.vae, "vae.")
    tensors = ldm_unet(pipeline.unet) | ldm_vae(pipeline.vae)
    if "XL" in name:
        tensors |= clip(pipeline.text_encoder, "conditioner.embedders.0.transformer.")
        return tensors | open_clip(pipeline.text_encoder_2, "conditioner.embedders.1.model.")
    trainers = {"alphas_cumprod": torch.ones(1000), "model_ema.decay": torch.tensor(0.999)}
    return tensors | trainers | clip(pipeline.text_encoder, "cond_stage_model.transformer.")


def save(tensors, path, dtype=None, metadata=None):
    def stored(tensor):
        cast = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        return cast.clone(memory_format=torch.contiguous_format)

    save_file({name: stored(tensor) for name, tensor in tensors.items()}, path, metadata)
    return path


def reseeded(model, seed=1):
    """Moves every weight, so that the model is another of the same shape, with no zeros."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = parameter + 0.05 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def stock_pixels(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    output = pipeline(prompt=PROMPT, generator=generator, output_type="np", **STILL | options)
    return np.asarray(output[0][0]) * 255


def omni_pixels(omni, **options):
    (result,) = omni.generate(PROMPT, seed=0, **STILL | options)
    return np.asarray(result.video.frames if "num_frames" in options else result.images[0])


def assert_same_picture(ours, stock):
    np.testing.assert_allclose(np.asarray(ours, np.float32), stock, rtol=0, atol=1)
