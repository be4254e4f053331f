"""Writes seeded IP-Adapters in their makers' layouts, and compares pictures with stock's."""

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

HIDDEN, POOLED = 16, 12
FAST = {"width": 32, "height": 32, "num_inference_steps": 2}
_VISION = {"hidden_size": HIDDEN, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
_VISION |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def save_encoder(folder, kind="clip", pooled=POOLED):
    """The kinds "whole clip" and "siglip" have a text tower too, as their makers publish them."""
    torch.manual_seed(0)
    vision, text = _VISION | {"projection_dim": pooled}, _TEXT | {"vocab_size": 8}
    if kind == "clip":
        model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**vision))
    elif kind == "whole clip":
        config = transformers.CLIPConfig(
            text_config=text, vision_config=vision, projection_dim=pooled
        )
        model = transformers.CLIPModel(config)
    else:
        config = transformers.SiglipConfig(text_config=text, vision_config=_VISION)
        model = transformers.SiglipModel(config)
    model.save_pretrained(folder)
    return folder


def _linear(name, rows, columns, bias=True):
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def _norm(name, width):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _resampler(width):
    shapes = {"latents": (1, 3, 64)} | _linear("proj_in", 64, HIDDEN)
    shapes |= _linear("proj_out", width, 64) | _norm("norm_out", width)
    for layer in (f"layers.{index}" for index in range(4)):
        for name in ("0.norm1", "0.norm2", "1.0"):
            shapes |= _norm(f"{layer}.{name}", 64)
        sizes = {"0.to_q": (64, 64), "0.to_kv": (128, 64), "0.to_out": (64, 64)}
        for name, size in (sizes | {"1.1": (256, 64), "1.3": (64, 256)}).items():
            shapes |= _linear(f"{layer}.{name}", *size, bias=False)
    return shapes


def _pooled_projection(width):
    return _linear("proj", 4 * width, POOLED) | _norm("norm", width)


def _save(path, groups, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(path.name))
    tensors = {
        group: {
            name: (torch.randn(shape, generator=generator) / shape[-1] ** 0.25).to(dtype)
            for name, shape in shapes.items()
        }
        for group, shapes in groups.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".bin":
        torch.save(tensors, path)
    else:
        save_file({f"{g}.{k}": x for g, group in tensors.items() for k, x in group.items()}, path)
    return path


def save_unet_adapter(path, unet, plus=False):
    """As in h94/IP-Adapter: in 16 bits, with a number for each attention layer."""
    width, layers = unet.config.cross_attention_dim, {}
    for index, name in enumerate(unet.attn_processors):
        if ".attn2." in name:
            rows = unet.get_submodule(name.removesuffix(".processor")).to_k.out_features
            layers |= {f"{index}.to_{part}_ip.weight": (rows, width) for part in "kv"}
    projection = _resampler(width) if plus else _pooled_projection(width)
    return _save(path, {"image_proj": projection, "ip_adapter": layers}, torch.float16)


def save_flux_adapter(path, transformer):
    """As XLabs saves it."""
    width, layers = transformer.config.joint_attention_dim, {}
    for index in range(transformer.config.num_layers):
        for part in "kv":
            name = f"{index}.processor.ip_adapter_double_stream_{part}_proj"
            layers |= _linear(name, transformer.inner_dim, width)
    groups = {"ip_adapter_proj_model": _pooled_projection(width), "double_blocks": layers}
    return _save(path, groups)


def save_sd3_adapter(path, transformer):
    """As InstantX saves it."""
    width, head = transformer.inner_dim, transformer.config.attention_head_dim
    projection = _resampler(width) | _linear("time_embedding.linear_1", 64, 8)
    projection |= _linear("time_embedding.linear_2", 64, 64)
    for index in range(4):
        projection |= _linear(f"layers.{index}.2.1", 256, 64)
    layers = {}
    for index in range(len(transformer.attn_processors)):
        layers |= _linear(f"{index}.norm_ip.linear", 2 * width, 64)
        layers |= {f"{index}.to_{part}_ip.weight": (width, width) for part in "kv"}
        layers |= {f"{index}.norm_{part}.weight": (head,) for part in ("q", "k", "ip_k")}
    return _save(path, {"image_proj": projection, "ip_adapter": layers})


def stock_pictures(pipeline, prompt="a cat", seeds=(3,), **options):
    pipeline.set_progress_bar_config(disable=True)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return [pipeline(prompt=prompt, generator=x, **FAST | options).images[0] for x in generators]


def omni_pictures(omni, prompt="a cat", **options):
    return omni.generate(prompt, seed=3, **FAST | options)[0].images


def distance(first, second):
    """The most levels by which two lists of pictures differ."""
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()
