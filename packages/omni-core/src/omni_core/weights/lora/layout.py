"""Lists a component's parameters, and finds them by the names that LoRA files give them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from omni_core.internals.torch_modules import uncompiled_name
from omni_core.plugin import InputError
from omni_core.weights.lora.formats import lora_formats
from omni_core.weights.parts import parts_of
from omni_core.weights.quantized.layers import QuantizedEmbedding, QuantizedLinear

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ATTENTION_PROJECTION = re.compile(r"(.*)\.(to_[qkv]|add_[qkv]_proj)")
# Renames that the files of many models need, in the form of `LoraFormat.renames`.
_RENAMES = [
    (r"(.+)_to_out", r"\1_to_out_0"),
    (r"(.+_self_attn)_to_(q|k|v|out)", r"\1_\2_proj"),
    (r"model_(.+)", r"\1"),
]


class ParameterInfo(NamedTuple):
    """A ParameterInfo holds what a LoRA must know about one parameter, which is not its values."""

    shape: torch.Size
    is_transposed: bool
    """transformers' Conv1D keeps a linear layer's weight as [in, out]."""
    obstacle: str | None
    """Why it cannot be edited, and the remedy. It follows the name, as in "is quantized"."""


@dataclass
class ParameterLayout:
    """A ParameterLayout lists the parameters of one component."""

    parameters: dict[str, ParameterInfo]
    by_flat_name: dict[str, list[str]]
    """The names of the parameters that each name with underscores for dots could mean."""

    @classmethod
    def of(cls, component: nn.Module) -> "ParameterLayout":
        """Reads a component, under the names that it had before PEFT or torch.compile."""
        layout = cls({}, {})
        modules = dict(component.named_modules(remove_duplicate=False))
        parts = parts_of(component)
        for path, parameter in component.named_parameters(remove_duplicate=False):
            name = uncompiled_name(path).replace(".base_layer.", ".")
            name = name.removeprefix("base_model.model.")
            layer = modules[path.rpartition(".")[0]]
            shape = parameter.shape
            if isinstance(layer, QuantizedLinear) and parameter is layer.weight:
                shape = torch.Size((layer.out_features, layer.in_features))
            if path in parts:  # A LoRA is made for the whole, whatever this rank has of it.
                shape = torch.Size(parts[path].whole_shape)
            layout.parameters[name] = ParameterInfo(
                shape=shape,
                is_transposed=type(layer).__name__ == "Conv1D",
                obstacle=_obstacle(path, parameter, modules),
            )
            layout.by_flat_name.setdefault(_flatten(name.removesuffix(".weight")), []).append(name)
        return layout

    def find(self, layer: str) -> list[str]:
        """Returns the parameters that a file means by `layer`: none, one, or several if fused."""
        if "." in layer and f"{layer}.weight" in self.parameters:
            return [f"{layer}.weight"]
        for flat_names in _readings(_flatten(layer)):
            candidates = [self.by_flat_name.get(flat_name, []) for flat_name in flat_names]
            if not candidates or not all(candidates):
                continue
            most_ambiguous = max(candidates, key=len)
            if len(most_ambiguous) > 1:
                raise InputError(
                    f"{layer} could be {' or '.join(most_ambiguous)}. Save it with dotted names."
                )
            return [names[0] for names in candidates]
        return []


def _obstacle(path: str, parameter: nn.Parameter, modules: Mapping[str, nn.Module]) -> str | None:
    if ".base_layer." in path:
        return "is wrapped by PEFT. Call unload_lora_weights() or unload() first"
    if isinstance(modules[path.rpartition(".")[0]], QuantizedEmbedding):
        return "is a quantized embedding. Load the model in 16 or 32 bits"
    if parameter.dtype not in _FLOATS or type(parameter) is not nn.Parameter:
        return f"is quantized ({parameter.dtype}). Load the model in 16 or 32 bits"
    projection = _ATTENTION_PROJECTION.fullmatch(path.rpartition(".")[0])
    if projection and vars(modules[projection[1]]).get("fused_projections"):
        return "is fused with its neighbours. Call unfuse_qkv_projections() first"
    return None


def _readings(flat_name: str) -> Iterator[list[str]]:
    """Yields the flat names that a layer may have in a model: its own, then each rename's."""
    yield flat_name.split()  # As a list of one name, or of none if it is empty.
    renames = list(_RENAMES)
    for lora_format in lora_formats():
        renames += lora_format.renames
    for pattern, template in renames:
        if match := re.fullmatch(pattern, flat_name):
            yield match.expand(template).split()


def _flatten(layer: str) -> str:
    """Returns kohya's spelling, less the levels that come and go between libraries' releases."""
    flat_name = uncompiled_name(layer.replace(".", "_")).replace("_processor_", "_")
    return flat_name.removeprefix("text_model_")
