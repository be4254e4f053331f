"""Lists a component's parameters, and finds them by the names that LoRA files give them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from omni_core.internals.weights import uncompiled_name
from omni_core.plugin import InputError
from omni_core.weights.lora.formats import lora_formats

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ATTENTION_PROJECTION = re.compile(r"(.*)\.(to_[qkv]|add_[qkv]_proj)")
# What diffusers' converters lose or cannot read. Several targets share the rows of a fused layer.
_RENAMES = [
    (r"(.+)_to_out", r"\1_to_out_0"),
    (r"(.+_self_attn)_to_(q|k|v|out)", r"\1_\2_proj"),
    (r"model_(.+)", r"\1"),
    (r"(up_blocks_\d+)_attentions_\d+_conv", r"\1_upsamplers_0_conv"),
    (r"(.+_attention)_qkv", r"\1_to_q \1_to_k \1_to_v"),
    (r"(.+_attention)_out", r"\1_to_out_0"),
    (r"(.+_attention)_([qk])_norm", r"\1_norm_\2"),
    (r"(x_embedder|final_layer)(.*)", r"all_\1_2-1\2"),
    (
        r"single_blocks_(\d+)_linear1",
        " ".join(
            rf"single_transformer_blocks_\1_{end}"
            for end in ("attn_to_q", "attn_to_k", "attn_to_v", "proj_mlp")
        ),
    ),
    *(
        (rf"{theirs}_norm_(?:(q)uery|(k)ey)_norm(?:_scale)?", rf"{ours}\2\3")
        for theirs, ours in (
            (r"double_blocks_(\d+)_img_attn", r"transformer_blocks_\1_attn_norm_"),
            (r"double_blocks_(\d+)_txt_attn", r"transformer_blocks_\1_attn_norm_added_"),
            (r"single_blocks_(\d+)", r"single_transformer_blocks_\1_attn_norm_"),
        )
    ),
    *(
        (rf"(blocks_\d+)_{theirs}_{old}", rf"\1_{ours}_{new}")
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for old, new in (
            ("([qkv])", r"to_\2"),
            ("o", "to_out_0"),
            ("(norm_[qk])", r"\2"),
            ("([kv])_img", r"add_\2_proj"),
            ("norm_k_img", "norm_added_k"),
        )
    ),
    (r"(blocks_\d+)_ffn_0", r"\1_ffn_net_0_proj"),
    (r"(blocks_\d+)_ffn_2", r"\1_ffn_net_2"),
    (r"(blocks_\d+)_norm3", r"\1_norm2"),
    (r"(?:(blocks_\d+_)|head_)modulation", r"\1scale_shift_table"),
    (r"(text|time)_embedding_0", r"condition_embedder_\1_embedder_linear_1"),
    (r"(text|time)_embedding_2", r"condition_embedder_\1_embedder_linear_2"),
    (r"time_projection_1", "condition_embedder_time_proj"),
    (r"head_head", "proj_out"),
    *(
        (f"img_emb_proj_{index}", f"condition_embedder_image_embedder_{new}")
        for index, new in ((0, "norm1"), (1, "ff_net_0_proj"), (3, "ff_net_2"), (4, "norm2"))
    ),
]


class ParameterInfo(NamedTuple):
    """A ParameterInfo holds what a LoRA must know about one parameter, which is not its values."""

    shape: torch.Size
    is_transposed: bool
    """transformers' Conv1D keeps a linear layer's weight as [in, out]."""
    obstacle: str | None
    """Why it cannot be edited, with the remedy, as the rest of a sentence about it."""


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
        for path, parameter in component.named_parameters(remove_duplicate=False):
            name = uncompiled_name(path).replace(".base_layer.", ".")
            name = name.removeprefix("base_model.model.")
            layer = modules[path.rpartition(".")[0]]
            layout.parameters[name] = ParameterInfo(
                shape=parameter.shape,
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
    if parameter.dtype not in _FLOATS or type(parameter) is not nn.Parameter:
        return f"is quantized ({parameter.dtype}). Load the model in 16 or 32 bits"
    projection = _ATTENTION_PROJECTION.fullmatch(path.rpartition(".")[0])
    if projection and vars(modules[projection[1]]).get("fused_projections"):
        return "is fused with its neighbours. Call unfuse_qkv_projections() first"
    return None


def _readings(flat_name: str) -> Iterator[list[str]]:
    """Yields the flat names that a layer may have in a model: its own, then each rename's."""
    yield flat_name.split()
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
