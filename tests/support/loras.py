"""Writes seeded adapters in each format."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

# ComfyUI's prefix and kohya's. A model that goes by the name of its class counts as the denoiser.
DENOISER = ("diffusion_model.", "lora_unet_")
PREFIXES = {
    "text_encoder": ("text_encoders.clip_l.transformer.", "lora_te1_"),
    "text_encoder_2": ("text_encoders.clip_g.transformer.", "lora_te2_"),
    "unet": DENOISER,
    "transformer": DENOISER,
}


def save_lora(path, components, seed=0, rank=2, alpha=1.0, form="comfy"):
    """Adapts each Linear and Conv2d, and returns component -> parameter -> delta at scale 1.

    `path` is a folder for the form "peft", and a file for the others.
    """
    generator = torch.Generator().manual_seed(seed)
    tensors, deltas = {}, {}
    for component, model in components.items():
        for path_in_model, layer in model.named_modules():
            if not isinstance(layer, nn.Linear | nn.Conv2d):
                continue
            name, shape = path_in_model.replace("_orig_mod.", ""), layer.weight.shape
            down = torch.randn(rank, *shape[1:], generator=generator) / shape[1:].numel() ** 0.5
            up = 0.3 * torch.randn(shape[0], rank, *[1] * len(shape[2:]), generator=generator)
            delta = alpha / rank * up.flatten(1) @ down.flatten(1)
            deltas.setdefault(component, {})[f"{name}.weight"] = delta.view(shape)
            stem = _stem(form, component, name, alone=len(components) == 1)
            parts = ("lora_down", "lora_up") if form == "kohya" else ("lora_A", "lora_B")
            tensors |= {f"{stem}.{parts[0]}.weight": down, f"{stem}.{parts[1]}.weight": up}
            if form != "peft":
                tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    path = Path(path)
    if form == "peft":
        path.mkdir(parents=True, exist_ok=True)
        targets = sorted({name.removesuffix(".weight") for d in deltas.values() for name in d})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
        (path / "adapter_config.json").write_text(json.dumps(config))
        path /= "adapter_model.safetensors"
    save_file(tensors, path)
    return deltas


def save_dora(path, model, seed=0):
    """Gives a denoiser's linear layers each kind of term in turn, with DoRA along either axis."""
    generator = torch.Generator().manual_seed(seed)
    linears = [(name, x.weight) for name, x in model.named_modules() if isinstance(x, nn.Linear)]
    tensors = {}
    for index, (name, weight) in enumerate(linears):
        rows, columns = weight.shape
        up, down = (rows, 2), (2, columns)
        shapes = [
            {"lora_up.weight": up, "lora_down.weight": down},
            {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down},
            {"lokr_w1": (2, 2), "lokr_w2_a": (rows // 2, 2), "lokr_w2_b": (2, columns // 2)},
        ][index % 3]
        for role, shape in shapes.items():
            tensors[f"diffusion_model.{name}.{role}"] = 0.2 * torch.randn(
                shape, generator=generator
            )
        norms = weight.detach().norm(dim=(index + seed) % 2, keepdim=True)
        factors = 0.7 + 0.6 * torch.rand(norms.shape, generator=generator)
        tensors[f"diffusion_model.{name}.dora_scale"] = norms * factors
    save_file(tensors, path)


def _stem(form, component, name, alone):
    if form == "peft":
        plain = alone and component != "transformer_2"
        return f"base_model.model.{name}" if plain else f"base_model.model.{component}.{name}"
    prefixes = PREFIXES.get(component, None if component.islower() else DENOISER)
    if prefixes is None:
        return f"{component}.{name}"
    return {"comfy": prefixes[0] + name, "kohya": prefixes[1] + name.replace(".", "_")}[form]
