"""Gives diffusers' names for the layers that LoRAs name as in Z-Image's original code."""

from omni_core.weights.lora.formats import LoraFormat

_RENAMES = [
    (r"(.+_attention)_qkv", r"\1_to_q \1_to_k \1_to_v"),
    (r"(.+_attention)_out", r"\1_to_out_0"),
    (r"(.+_attention)_([qk])_norm", r"\1_norm_\2"),
    (r"(x_embedder|final_layer)(.*)", r"all_\1_2-1\2"),
]

LORA_CONVERTERS = {"z-image": LoraFormat(renames=_RENAMES)}
