"""Gives diffusers' names for the layers that LoRAs name as in Wan's original code."""

from omni_core.weights.lora.formats import LoraFormat


def _attention_renames(original: str, stock: str) -> list[tuple[str, str]]:
    return [
        (rf"(blocks_\d+)_{original}_([qkv])", rf"\1_{stock}_to_\2"),
        (rf"(blocks_\d+)_{original}_o", rf"\1_{stock}_to_out_0"),
        (rf"(blocks_\d+)_{original}_(norm_[qk])", rf"\1_{stock}_\2"),
        (rf"(blocks_\d+)_{original}_([kv])_img", rf"\1_{stock}_add_\2_proj"),
        (rf"(blocks_\d+)_{original}_norm_k_img", rf"\1_{stock}_norm_added_k"),
    ]


_RENAMES = [
    *_attention_renames("self_attn", "attn1"),
    *_attention_renames("cross_attn", "attn2"),
    (r"(blocks_\d+)_ffn_0", r"\1_ffn_net_0_proj"),
    (r"(blocks_\d+)_ffn_2", r"\1_ffn_net_2"),
    (r"(blocks_\d+)_norm3", r"\1_norm2"),
    (r"(?:(blocks_\d+_)|head_)modulation", r"\1scale_shift_table"),
    (r"(text|time)_embedding_0", r"condition_embedder_\1_embedder_linear_1"),
    (r"(text|time)_embedding_2", r"condition_embedder_\1_embedder_linear_2"),
    ("time_projection_1", "condition_embedder_time_proj"),
    ("head_head", "proj_out"),
    ("img_emb_proj_0", "condition_embedder_image_embedder_norm1"),
    ("img_emb_proj_1", "condition_embedder_image_embedder_ff_net_0_proj"),
    ("img_emb_proj_3", "condition_embedder_image_embedder_ff_net_2"),
    ("img_emb_proj_4", "condition_embedder_image_embedder_norm2"),
]

_IMAGE_LAYERS = (
    r"blocks_\d+_(cross_attn_(k|v|norm_k)_img|attn2_(add_[kv]_proj|norm_added_k))"
    r"|(img_emb|condition_embedder_image_embedder)_.+"
)
_OPTIONAL_LAYERS = {_IMAGE_LAYERS: "with which Wan 2.1's image-to-video models read a picture"}

LORA_CONVERTERS = {"wan": LoraFormat(renames=_RENAMES, optional_layers=_OPTIONAL_LAYERS)}
