"""The parameters of a component, and the names that files give them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from omni_core.plugin import InputError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FUSED = re.compile(r"(.*)\.(to_[qkv]|add_[qkv]_proj)")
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


class Slot(NamedTuple):
    shape: torch.Size
    transposed: bool  # transformers' Conv1D keeps a linear layer's weight as [in, out].
    obstacle: str | None


@dataclass
class Layout:
    slots: dict[str, Slot]
    flattened: dict[str, list[str]]

    @classmethod
    def of(cls, component: nn.Module) -> "Layout":
        layout = cls({}, {})
        modules = dict(component.named_modules(remove_duplicate=False))
        for path, parameter in component.named_parameters(remove_duplicate=False):
            owner = path.rpartition(".")[0]
            name = path.replace("_orig_mod.", "").replace(".base_layer.", ".")
            name, obstacle = name.removeprefix("base_model.model."), None
            if ".base_layer." in path:
                obstacle = "is wrapped by PEFT. Call unload_lora_weights() or unload() first"
            elif parameter.dtype not in _FLOATS or type(parameter) is not nn.Parameter:
                obstacle = f"is quantized ({parameter.dtype}). Load the model in 16 or 32 bits"
            elif (match := _FUSED.fullmatch(owner)) and vars(modules[match[1]]).get(
                "fused_projections"
            ):
                obstacle = "is fused with its neighbours. Call unfuse_qkv_projections() first"
            transposed = type(modules[owner]).__name__ == "Conv1D"
            layout.slots[name] = Slot(parameter.shape, transposed, obstacle)
            layout.flattened.setdefault(_flatten(name.removesuffix(".weight")), []).append(name)
        return layout

    def find(self, layer: str) -> list[str]:
        """The parameters that a file means by `layer`: none, one, or the parts of a fused one."""
        if "." in layer and f"{layer}.weight" in self.slots:
            return [f"{layer}.weight"]
        flat = _flatten(layer)
        for pattern, template in [(".+", r"\g<0>"), *_RENAMES]:
            if match := re.fullmatch(pattern, flat):
                found = [self.flattened.get(name, []) for name in match.expand(template).split()]
                if found and all(found):
                    if len(clash := max(found, key=len)) > 1:
                        raise InputError(
                            f"{layer} could be {' or '.join(clash)}. Save it with dotted names."
                        )
                    return [names[0] for names in found]
        return []


def _flatten(layer: str) -> str:
    """kohya's spelling, less the levels that come and go between releases of the libraries."""
    flat = layer.replace(".", "_").replace("_orig_mod_", "").replace("_processor_", "_")
    return flat.removeprefix("text_model_")
