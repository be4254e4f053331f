"""Asks diffusers where the layers of an original architecture went.

Its converters drop some tensors and misapply some alphas, so they never see the adapter. They get
factors of rank 1 with numbered rows, and what they return shows where each row belongs.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.weights.lora import keys
from omni_core.weights.lora.layout import Layout

Route = list[tuple[str, Tensor | slice]]  # Each parameter, and its rows of the file's layer.
_SPELLINGS = (
    ("lora_unet_", "_", "lora_down", "lora_up"),
    ("diffusion_model.", ".", "lora_A", "lora_B"),
)
# DiffSynth's files, known by the adapter's name in their keys, order fused rows differently.
_NAMED = ("diffusion_model.", ".", "lora_A.default", "lora_B.default")
_SPAN = 2**24  # Row numbers set aside for each layer.


def convert(
    sizes: Mapping[str, tuple[int, int]],
    model: nn.Module,
    layout: Layout,
    converter: Any,
    named: bool,
) -> dict[str, Route]:
    """The routes of those layers, given with their rows and columns, that diffusers knows."""
    if not hasattr(converter, "lora_state_dict"):
        from diffusers import loaders

        family = type(model).__name__.partition("Transformer")[0]
        family = "StableDiffusionXL" if family == "UNet2DConditionModel" else family
        converter = getattr(loaders, f"{family}LoraLoaderMixin", None)
    routes: dict[str, Route] = {}
    # Some converters count up to the highest block that is named.
    layers = [layer for layer in sizes if converter and not re.search(r"\d{4}", layer)]
    # Some need whole blocks, and others give up on all layers for the sake of one.
    for batch in (layers, *([layer] for layer in layers)):
        for spelling in (_NAMED, *_SPELLINGS) if named else _SPELLINGS:
            if left := {layer: sizes[layer] for layer in batch if layer not in routes}:
                routes |= _probe(left, spelling, model, layout, converter)
    return routes


def _probe(
    sizes: Mapping[str, tuple[int, int]],
    spelling: tuple[str, str, str, str],
    model: nn.Module,
    layout: Layout,
    converter: Any,
) -> dict[str, Route]:
    prefix, separator, down, up = spelling
    layers, probe = list(sizes), {}
    for index, (layer, (rows, columns)) in enumerate(sizes.items()):
        name = prefix + layer.replace(".", separator)
        probe[f"{name}.{down}.weight"] = _numbers(columns)[None]
        probe[f"{name}.{up}.weight"] = _numbers(rows)[:, None] + index * _SPAN
        if separator == "_":
            probe[f"{name}.alpha"] = torch.tensor(1.0)
    found: dict[str, list[tuple[str, Tensor]]] = {}
    try:
        answer = converter.lora_state_dict(probe, unet_config=getattr(model, "config", None))
        answer = answer[0] if isinstance(answer, tuple) else answer
        for target, parts in keys.group(answer).items():
            names = layout.find(re.sub(r"^(unet|transformer)\.", "", target))
            if len(names) == 1 and parts.keys() >= {"up", "down"}:
                numbers = answer[parts["up"]].flatten()
                index = int(numbers[0]) // _SPAN
                if answer[parts["down"]].flatten().equal(_numbers(sizes[layers[index]][1])):
                    found.setdefault(layers[index], []).append((names[0], numbers - index * _SPAN))
    except Exception:  # They reject a name with anything from KeyError to AssertionError.
        return {}
    return {
        layer: [(name, rows.long()) for name, rows in route]
        for layer, route in found.items()
        if torch.cat([rows for _, rows in route]).sort().values.equal(_numbers(sizes[layer][0]))
    }


def _numbers(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device="cpu")
