"""Asks diffusers where the layers of an original architecture went in its own models.

Its converters drop some tensors and misapply some alphas, so they never see the real adapter. They
get a probe: factors of rank 1 with numbered rows. What they return shows where each row belongs.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_core.weights.lora import keys
from omni_core.weights.lora.formats import lora_formats
from omni_core.weights.lora.layout import ParameterLayout

LayerTargets = list[tuple[str, Tensor | slice]]
"""The parameters that one of a file's layers edits, each with its rows of that layer."""


class _Spelling(NamedTuple):
    """One way in which trainers write the keys of a layer's two factors."""

    prefix: str
    separator: str
    down: str
    up: str


_KOHYA = _Spelling("lora_unet_", "_", "lora_down", "lora_up")
_DOTTED = _Spelling("diffusion_model.", ".", "lora_A", "lora_B")
# DiffSynth's files, known by the adapter's name in their keys, order fused rows differently.
_DIFFSYNTH = _Spelling("diffusion_model.", ".", "lora_A.default", "lora_B.default")
_ROW_NUMBERS_PER_LAYER = 2**24


def convert(
    sizes: Mapping[str, tuple[int, int]],
    model: nn.Module,
    layout: ParameterLayout,
    pipeline_class: Any,
    is_diffsynth: bool,
) -> dict[str, LayerTargets]:
    """Returns the targets of those layers that diffusers knows, given their rows and columns."""
    converter = pipeline_class if hasattr(pipeline_class, "lora_state_dict") else _loader_of(model)
    if converter is None:
        return {}
    spellings = (_DIFFSYNTH, _KOHYA, _DOTTED) if is_diffsynth else (_KOHYA, _DOTTED)
    # Some converters count up to the highest block that is named, so leave out huge numbers.
    layers = [layer for layer in sizes if not re.search(r"\d{4}", layer)]
    # Some need whole blocks, and others give up on all layers for the sake of one.
    batches = [layers, *([layer] for layer in layers)]
    targets: dict[str, LayerTargets] = {}
    for batch in batches:
        for spelling in spellings:
            remaining = {layer: sizes[layer] for layer in batch if layer not in targets}
            if remaining:
                targets |= _probe(remaining, spelling, model, layout, converter)
    return targets


def _loader_of(model: nn.Module) -> Any:
    """Returns the mixin of diffusers that converts LoRAs for a bare model, or None."""
    from diffusers import loaders

    class_name = type(model).__name__
    mixin_name = f"{class_name.partition('Transformer')[0]}LoraLoaderMixin"
    for lora_format in lora_formats():
        mixin_name = lora_format.loaders.get(class_name, mixin_name)
    return getattr(loaders, mixin_name, None)


def _probe(
    sizes: Mapping[str, tuple[int, int]],
    spelling: _Spelling,
    model: nn.Module,
    layout: ParameterLayout,
    converter: Any,
) -> dict[str, LayerTargets]:
    """Returns the targets of the layers whose every row comes back from the converter, once."""
    try:
        converted = converter.lora_state_dict(
            _numbered_factors(sizes, spelling), unet_config=getattr(model, "config", None)
        )
        state_dict = converted[0] if isinstance(converted, tuple) else converted
        rows_by_layer = _read_row_numbers(state_dict, sizes, layout)
    except Exception:  # They reject a name with anything from KeyError to AssertionError.
        return {}
    targets: dict[str, LayerTargets] = {}
    for layer, pieces in rows_by_layer.items():
        all_rows = torch.cat([rows for _, rows in pieces]).sort().values
        if all_rows.equal(_numbers(sizes[layer][0])):
            targets[layer] = [(name, rows.long()) for name, rows in pieces]
    return targets


def _numbered_factors(
    sizes: Mapping[str, tuple[int, int]], spelling: _Spelling
) -> dict[str, Tensor]:
    factors = {}
    for index, (layer, (rows, columns)) in enumerate(sizes.items()):
        name = spelling.prefix + layer.replace(".", spelling.separator)
        first_number = index * _ROW_NUMBERS_PER_LAYER
        factors[f"{name}.{spelling.down}.weight"] = _numbers(columns)[None]
        factors[f"{name}.{spelling.up}.weight"] = first_number + _numbers(rows)[:, None]
        if spelling is _KOHYA:
            factors[f"{name}.alpha"] = torch.tensor(1.0)
    return factors


def _read_row_numbers(
    state_dict: Mapping[str, Tensor], sizes: Mapping[str, tuple[int, int]], layout: ParameterLayout
) -> dict[str, list[tuple[str, Tensor]]]:
    """Returns, for each probed layer, the parameters that got rows of it, and which rows."""
    layers = list(sizes)
    rows_by_layer: dict[str, list[tuple[str, Tensor]]] = {}
    for target, target_keys in keys.group(state_dict).items():
        names = layout.find(re.sub(r"^(unet|transformer)\.", "", target))
        if len(names) != 1 or not target_keys.keys() >= {"up", "down"}:
            continue
        numbers = state_dict[target_keys["up"]].flatten()
        index = int(numbers[0]) // _ROW_NUMBERS_PER_LAYER
        layer = layers[index]
        columns = state_dict[target_keys["down"]].flatten()
        if columns.equal(_numbers(sizes[layer][1])):
            rows = numbers - index * _ROW_NUMBERS_PER_LAYER
            rows_by_layer.setdefault(layer, []).append((names[0], rows))
    return rows_by_layer


def _numbers(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device="cpu")
