"""Gives diffusers' names for the layers that LoRAs name as in Flux's original code."""

from omni_core.weights.lora.formats import LoraFormat

_QK_NORM = "_norm_(?:(q)uery|(k)ey)_norm(?:_scale)?"
_FUSED_IN_LINEAR1 = ("attn_to_q", "attn_to_k", "attn_to_v", "proj_mlp")

_RENAMES = [
    (
        r"single_blocks_(\d+)_linear1",
        " ".join(rf"single_transformer_blocks_\1_{layer}" for layer in _FUSED_IN_LINEAR1),
    ),
    (rf"double_blocks_(\d+)_img_attn{_QK_NORM}", r"transformer_blocks_\1_attn_norm_\2\3"),
    (rf"double_blocks_(\d+)_txt_attn{_QK_NORM}", r"transformer_blocks_\1_attn_norm_added_\2\3"),
    (rf"single_blocks_(\d+){_QK_NORM}", r"single_transformer_blocks_\1_attn_norm_\2\3"),
]

LORA_CONVERTERS = {"flux": LoraFormat(renames=_RENAMES)}
