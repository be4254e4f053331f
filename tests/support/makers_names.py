"""Gives more families' denoisers their makers' names, as stand-ins for published files.

Tests check the names by having diffusers' own converter read them.
"""

from types import SimpleNamespace

import torch

from support.single_files import (
    DENOISER,
    DOUBLE_BLOCK_ATTENTION,
    WAN,
    flux_transformer,
    renamed,
    stacked,
)

_QKV = ["to_q.", "to_k.", "to_v."]
_ADDED_QKV = ["add_q_proj.", "add_k_proj.", "add_v_proj."]
_LTX = {"proj_in": "patchify_proj", "time_embed": "adaln_single", "norm_([qk])": r"\1_norm"}
_MLP = {r"linear_1(?=\.)": "mlp.0", r"linear_2(?=\.)": "mlp.2"}


def _with_halves_swapped(state, part="norm_out.linear."):
    return {
        name: torch.cat(tensor.chunk(2)[::-1]) if name.startswith(part) else tensor
        for name, tensor in state.items()
    }


def aura_flow(model):
    rules = {
        r"^time_step_proj\.linear_1": "t_embedder.mlp.0",
        r"^time_step_proj\.linear_2": "t_embedder.mlp.2",
        "^context_embedder": "cond_seq_linear",
        r"^single_transformer_blocks(\.\d+)\.norm1\.linear": r"single_layers\1.modCX.1",
        r"^single_transformer_blocks(\.\d+)\.ff": r"single_layers\1.mlp",
        r"^single_transformer_blocks(\.\d+)\.attn\.to_(.)(ut\.0)?": r"single_layers\1.attn.w1\2",
        "^joint_transformer_blocks": "double_layers",
        r"norm1\.linear": "modX.1",
        r"norm1_context\.linear": "modC.1",
        "to_add_out": "w1o",
        "add_(.)_proj": r"w1\1",
        r"to_(.)(ut\.0)?": r"w2\1",
        r"\.ff\.": ".mlpX.",
        "ff_context": "mlpC",
        r"\.linear_(\d)": r".c_fc\1",
        "out_projection": "c_proj",
        "^proj_out": "final_linear",
        r"^norm_out\.linear": "modF.1",
        r"^pos_embed\.pos_embed": "positional_encoding",
        r"^pos_embed\.proj": "init_x_linear",
    }
    return renamed(_with_halves_swapped(model.state_dict()), rules, "model.")


def chroma(model):
    state = dict(model.state_dict())
    state |= {f"norm_out.linear.{kind}": torch.zeros(2) for kind in ("weight", "bias")}
    tensors = flux_transformer(SimpleNamespace(state_dict=lambda: state))
    tensors = renamed(tensors, {r"(norms\.\d)\.weight": r"\1.scale"})
    return {name: tensor for name, tensor in tensors.items() if "adaLN" not in name}


def cosmos2(model):
    layers = {"1": "self_attn", "2": "cross_attn", "3": "mlp"}
    rules = {
        "^transformer_blocks": "blocks",
        r"\.attn(\d)": lambda match: f".{layers[match[1]]}",
        r"\.norm(\d)\.linear_": lambda match: f".adaln_modulation_{layers[match[1]]}.",
        r"ff\.net\.0\.proj": "mlp.layer1",
        r"ff\.net\.2": "mlp.layer2",
        "to_([qkv])": r"\1_proj",
        r"to_out\.0": "output_proj",
        "norm_([qk])": r"\1_norm",
        r"^time_embed\.t_embedder": "t_embedder.1",
        r"^time_embed\.norm": "t_embedding_norm",
        r"^patch_embed\.proj": "x_embedder.proj.1",
        r"^norm_out\.linear_": "final_layer.adaln_modulation.",
        "^proj_out": "final_layer.linear",
    }
    tensors = renamed(model.state_dict(), rules, "net.")
    return tensors | {"logvar.1.weight": torch.ones(1, 8), "net.pos_embedder.seq": torch.ones(8)}


def flux2(model):
    state = stacked(_with_halves_swapped(model.state_dict()), _QKV, "qkv.")
    rules = {
        r"^single_transformer_blocks(\.\d+)\.attn\.to_qkv_mlp_proj": r"single_blocks\1.linear1",
        r"^single_transformer_blocks(\.\d+)\.attn\.to_out": r"single_blocks\1.linear2",
        r"^single_transformer_blocks(\.\d+)\.attn": r"single_blocks\1.norm",
        "^transformer_blocks": "double_blocks",
        **DOUBLE_BLOCK_ATTENTION,
        r"\.ff\.": ".img_mlp.",
        "ff_context": "txt_mlp",
        "linear_in": "0",
        "linear_out": "2",
        r"^time_guidance_embed\.(time|guidance)\w+": r"\1_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        r"(modulation\w*)\.linear": r"\1.lin",
        "^context_embedder": "txt_in",
        "^x_embedder": "img_in",
        "^proj_out": "final_layer.linear",
        r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    }
    return renamed(stacked(state, _ADDED_QKV, "add_qkv."), rules)


def hunyuan_video(model):
    state = stacked(_with_halves_swapped(model.state_dict()), _QKV, "qkv.")
    state = stacked(state, _ADDED_QKV, "add_qkv.")
    for name in [name for name in state if "proj_mlp" in name]:
        qkv = state.pop(name.replace("proj_mlp", "attn.qkv"))
        state[name.replace("proj_mlp", "linear1")] = torch.cat([qkv, state.pop(name)])
    rules = {
        r"^context_embedder\.\w+\.timestep_embedder\.linear_1": "txt_in.t_embedder.mlp.0",
        r"^context_embedder\.\w+\.timestep_embedder\.linear_2": "txt_in.t_embedder.mlp.2",
        r"^context_embedder\.time_text_embed\.text_embedder": "txt_in.c_embedder",
        r"^context_embedder\.proj_in": "txt_in.input_embedder",
        r"^context_embedder\.token_refiner\.refiner_": "txt_in.individual_token_refiner.",
        r"^(txt_in.*)attn\.": r"\1self_attn_",
        r"^(txt_in.*)\.ff\.": r"\1.mlp.",
        r"^(txt_in.*)norm_out\.linear": r"\1adaLN_modulation.1",
        r"^time_text_embed\.text_embedder\.linear_1": "vector_in.in_layer",
        r"^time_text_embed\.text_embedder\.linear_2": "vector_in.out_layer",
        r"^time_text_embed\.(time|guidance)\w+\.linear_1": r"\1_in.mlp.0",
        r"^time_text_embed\.(time|guidance)\w+\.linear_2": r"\1_in.mlp.2",
        r"^single_transformer_blocks(\.\d+)\.attn\.norm_(.)": r"single_blocks\1.\2_norm",
        r"^single_transformer_blocks(\.\d+)\.norm": r"single_blocks\1.modulation",
        r"^single_transformer_blocks(\.\d+)\.proj_out": r"single_blocks\1.linear2",
        "^single_transformer_blocks": "single_blocks",
        "^transformer_blocks": "double_blocks",
        r"attn\.add_qkv": "txt_attn_qkv",
        r"attn\.to_add_out": "txt_attn_proj",
        r"attn\.norm_added_(.)": r"txt_attn_\1_norm",
        r"attn\.norm_(.)": r"img_attn_\1_norm",
        r"\.attn\.": ".img_attn_",
        r"to_out\.0": "proj",
        r"norm1\.linear": "img_mod.linear",
        r"norm1_context\.linear": "txt_mod.linear",
        r"\.ff\.": ".img_mlp.",
        "ff_context": "txt_mlp",
        r"net\.0\.proj": "fc1",
        r"net\.2": "fc2",
        "^x_embedder": "img_in",
        "^proj_out": "final_layer.linear",
        r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    }
    return renamed(state, rules)


def krea2(model):
    rules = {
        "^img_in": "first",
        r"^time_embed\.linear_1": "tmlp.0",
        r"^time_embed\.linear_2": "tmlp.2",
        "^time_mod_proj": "tproj.1",
        r"^txt_in\.norm\.weight": "txtmlp.0.scale",
        r"^txt_in\.linear_1": "txtmlp.1",
        r"^txt_in\.linear_2": "txtmlp.3",
        "^text_fusion": "txtfusion",
        "^transformer_blocks": "blocks",
        r"^final_layer\.norm\.weight": "last.norm.scale",
        r"^final_layer\.scale_shift_table": "last.modulation.lin",
        "^final_layer": "last",
        "to_gate": "gate",
        r"to_(.)(ut\.0)?": r"w\1",
        r"norm_(.)\.weight": r"qknorm.\1norm.scale",
        r"\.ff\.": ".mlp.",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
        "scale_shift_table": "mod.lin",
    }
    tensors = renamed(model.state_dict(), rules)
    return {name: each.flatten() if ".mod." in name else each for name, each in tensors.items()}


def ltx(model):
    return renamed(model.state_dict(), _LTX, DENOISER)


def ltx2(model):
    rules = {
        "av_cross_attn_(video|audio)_scale_shift": r"av_ca_\1_scale_shift_adaln_single",
        r"av_cross_attn_\w+_(a2v|v2a)_gate": r"av_ca_\1_gate_adaln_single",
        "(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
        "proj_in": "patchify_proj",
        r"^(audio_)?time_embed\.": r"\1adaln_single.",
        "norm_([qk])": r"\1_norm",
    }
    tensors = renamed(model.state_dict(), rules, DENOISER)
    return tensors | {f"{DENOISER}video_embeddings_connector.a.weight": torch.ones(2, 2)}


def lumina2(model):
    rules = {
        r"^time_caption_embed\.caption_embedder": "cap_embedder",
        r"^time_caption_embed\.timestep_embedder\.linear_1": "t_embedder.mlp.0",
        r"^time_caption_embed\.timestep_embedder\.linear_2": "t_embedder.mlp.2",
        r"^norm_out\.linear_1": "final_layer.adaLN_modulation.1",
        r"^norm_out\.linear_2": "final_layer.linear",
        r"norm1\.linear": "adaLN_modulation.1",
        r"\.norm(\d)(\.norm)?": r".attention_norm\1",
        r"\.attn\.": ".attention.",
        r"to_out\.0": "out",
        "norm_([qk])": r"\1_norm",
        r"linear_(\d)": r"w\1",
    }
    tensors = renamed(stacked(model.state_dict(), _QKV, "qkv."), rules, DENOISER)
    return tensors | {f"{DENOISER}norm_final.weight": torch.ones(8)}


def mochi(model):
    state = _with_halves_swapped(model.state_dict())
    state = stacked(state, [f"attn1.{each}" for each in _QKV], "attn1.qkv_x.")
    state = stacked(state, _ADDED_QKV, "qkv_y.")
    state = {n: torch.cat(x.chunk(2)[::-1]) if "net.0" in n else x for n, x in state.items()}
    rules = {
        "^patch_embed": "x_embedder",
        r"norm1_context\.linear(_1)?": "mod_y",
        r"^time_embed\.timestep_embedder": "t_embedder",
        **_MLP,
        r"^time_embed\.pooler": "t5_y_embedder",
        r"^time_embed\.caption_proj": "t5_yproj",
        "^transformer_blocks": "blocks",
        r"norm1\.linear": "mod_x",
        "attn1": "attn",
        "norm_added_(.)": r"\1_norm_y",
        "norm_([qk])": r"\1_norm_x",
        r"to_out\.0": "proj_x",
        "to_add_out": "proj_y",
        r"\.ff\.": ".mlp_x.",
        "ff_context": "mlp_y",
        r"net\.0\.proj": "w1",
        r"net\.2": "w2",
        r"^norm_out\.linear": "final_layer.mod",
        "^proj_out": "final_layer.linear",
    }
    return renamed(state, rules)


def qwen_image21(model):
    parts = ["img_mlp.gate_layer.", "img_mlp.proj."]
    return renamed(stacked(model.state_dict(), parts, "img_mlp.gate_up."), {}, DENOISER)


def sana(model):
    state = stacked(model.state_dict(), [f"attn1.{each}" for each in _QKV], "attn.qkv.")
    rules = {
        "^patch_embed": "x_embedder",
        r"^time_embed\.emb\.timestep_embedder": "t_embedder",
        r"^time_embed\.linear": "t_block.1",
        r"^caption_projection\.linear_": "y_embedder.y_proj.fc",
        **_MLP,
        "^caption_norm": "attention_y_norm",
        "^transformer_blocks": "blocks",
        r"attn2\.to_q": "cross_attn.q_linear",
        "attn1": "attn",
        "attn2": "cross_attn",
        r"to_out\.0": "proj",
        r"ff\.conv_(\w+)": r"mlp.\1_conv.conv",
        "^proj_out": "final_layer.linear",
        "^scale_shift_table": "final_layer.scale_shift_table",
    }
    tensors = renamed(stacked(state, ["attn2.to_k.", "attn2.to_v."], "attn2.kv_linear."), rules)
    return tensors | {"pos_embed": torch.ones(1, 4, 8), "y_embedder.y_embedding": torch.ones(4, 8)}


def unchanged(model):
    return renamed(model.state_dict(), {}, DENOISER)


def wan_vace(model):
    rules = {r"(vace_blocks\.\d+)\.proj_in": r"\1.before_proj"}
    rules[r"(vace_blocks\.\d+)\.proj_out"] = r"\1.after_proj"
    return renamed(model.state_dict(), rules | WAN)


def z_image(model):
    rules = {r"^all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", "norm_([qk])": r"\1_norm"}
    return renamed(stacked(model.state_dict(), _QKV, "qkv."), rules)
