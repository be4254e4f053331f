"""LoRA files become the right edits of weights, or are refused."""

import json
import os
from copy import deepcopy
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers import loaders
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from omni_core.config.lora import Lora, locate, parse_loras
from omni_core.plugin import InputError
from omni_core.weights.lora import edit, files, library
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.lora.library import LoraLibrary, stack_identity
from omni_core.weights.lora.terms import LoraTerm
from support import models, token_models
from support.loras import save_lora


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def write(tmp_path):
    def save(tensors, name="lora.safetensors", **metadata):
        save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / name, metadata or None)
        return tmp_path / name

    return save


def deltas(components, loras, converter=None, **options):
    """What the edits add to each parameter."""
    found = {}
    for home, edits in (
        LoraLibrary(components, converter, **options).edits(parse_loras(loras)).items()
    ):
        parameters = components[home].named_parameters(remove_duplicate=False)
        shapes = {name.replace("_orig_mod.", ""): value.shape for name, value in parameters}
        found[home] = {name: torch.zeros(shapes[name]) for name in edits}
        for name, change in edits.items():
            change.apply(found[home][name])
    return found


def modules(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


def difference(before, after):
    old, new = before.state_dict(), after.state_dict()
    return {name: new[name] - old[name] for name in old if not new[name].equal(old[name])}


def factors(layer, rows=4, columns=6, parts=("lora_down", "lora_up"), alpha=1.0):
    columns = (columns,) if isinstance(columns, int) else columns
    return {
        f"{layer}.{parts[0]}.weight": torch.randn(2, *columns),
        f"{layer}.{parts[1]}.weight": torch.randn(rows, 2, *[1] * len(columns[1:])),
    } | ({} if alpha is None else {f"{layer}.alpha": torch.tensor(alpha)})


def product(tensors, gain=0.5):
    down, up, *_ = tensors.values()
    return gain * (up.flatten(1) @ down.flatten(1)).view(len(up), *down.shape[1:])


def small():
    return nn.ModuleDict({"a": nn.Linear(6, 4), "b": nn.Linear(6, 4, bias=False)})


def randomized(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.3)
    return model


# Formats


@pytest.mark.parametrize("form", ["peft", "kohya", "comfy"])
def test_every_format_gives_the_same_change(form, tmp_path):
    components = modules(models.stable_diffusion_pipeline())
    expected = save_lora(tmp_path / "reference", components)
    save_lora(tmp_path / "lora", components, form=form)
    assert_close(deltas(components, tmp_path / "lora"), expected)


@pytest.mark.parametrize("form", ["peft", "kohya", "comfy"])
def test_a_bare_compiled_model_on_the_meta_device(form, tmp_path):
    model = token_models.qwen_image()[0]
    expected = save_lora(tmp_path / "lora", {"Qwen": model}, form=form)
    wrapper = nn.ModuleDict({"_orig_mod": model.to("meta")})
    assert_close(deltas({"Qwen": wrapper}, tmp_path / "lora"), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"to_v": 3}},
        {"alpha_pattern": {r"^mid_block.*\.to_q": 7, "attn2.to_q": 5, "v": 9, "^conv_in": 3}},
        {"lora_bias": True, "target_modules": ["to_out.0", "conv1"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
def test_a_folder_that_peft_wrote(options, tmp_path):
    base = models.conditional_unet()
    config = {"r": 2, "lora_alpha": 1, "target_modules": ["to_q", "to_v", "conv_in", "proj_in"]}
    tuned = randomized(peft.get_peft_model(deepcopy(base), peft.LoraConfig(**config | options)))
    tuned.save_pretrained(tmp_path)
    expected = difference(base, tuned.merge_and_unload())
    assert_close(deltas({"vae": small(), "unet": base}, tmp_path), {"unet": expected})


def test_transposed_layers_and_embeddings_of_a_text_encoder(tmp_path):
    square = transformers.pytorch_utils.Conv1D(4, 4)
    base = nn.ModuleDict({"transformer": nn.ModuleDict({"c": square}), "e": nn.Embedding(4, 4)})
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["c", "e"], fan_in_fan_out=True)
    tuned = randomized(peft.get_peft_model(deepcopy(base), config))
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = {"text_encoder": difference(base, tuned.merge_and_unload())}
    assert_close(deltas({"unet": small(), "text_encoder": base}, tmp_path), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_edited_on_windows(encoding, tmp_path):
    components = {"unet": small()}
    expected = save_lora(tmp_path, components, form="peft")
    text = json.dumps({"r": 2, "lora_alpha": 1}, indent=2).replace("\n", "\r\n")
    (tmp_path / "adapter_config.json").write_bytes(text.encode(encoding))
    assert_close(deltas(components, tmp_path / "adapter_model.safetensors"), expected)


def fused_by_diffusers(pipeline, path):
    before = deepcopy(modules(pipeline))
    pipeline.load_lora_weights(path.parent, weight_name=path.name)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    changed = {name: difference(before[name], part) for name, part in modules(pipeline).items()}
    return {name: change for name, change in changed.items() if change}


def test_the_alpha_in_diffusers_metadata(tmp_path):
    pipeline, saved = models.stable_diffusion_pipeline(), {}
    for name, target, alpha in (("unet", "to_k", 5), ("text_encoder", "q_proj", 3)):
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=[target])
        tuned = randomized(peft.inject_adapter_in_model(config, deepcopy(getattr(pipeline, name))))
        saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(tuned)
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(tmp_path, **saved)
    ours = deltas(modules(pipeline), tmp_path)
    assert_close(ours, fused_by_diffusers(pipeline, locate(Lora(str(tmp_path)))))


@pytest.mark.parametrize(
    "metadata", [{"alpha": "6"}, {"lora_adapter_metadata": '{"transformer.lora_alpha": 6}'}]
)
def test_an_alpha_for_the_whole_file(metadata, write):
    tensors = factors("diffusion_model.a", alpha=None)
    found = deltas({"transformer": small()}, write(tensors, **metadata))
    assert_close(found, {"transformer": {"a.weight": product(tensors, 3)}})


ATTENTION = "down_blocks.0.attentions.0.transformer_blocks.0.attn1"
CLIP = "text_model.encoder.layers.0"


def old_diffusers_file():
    tensors = {}
    for layer in (
        f"unet.{ATTENTION}.processor.to_q_lora",
        f"unet.{ATTENTION}.processor.to_out_lora",
        "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k.lora",
        f"text_encoder.{CLIP}.self_attn.to_q_lora",
        f"text_encoder.{CLIP}.self_attn.to_out_lora",
    ):
        tensors |= factors(layer, 32, 32, ("down", "up"), None)
    return tensors


def sdxl_file():
    return (
        factors("lora_unet_input_blocks_1_1_transformer_blocks_0_attn1_to_out_0", 32, 32)
        | factors("lora_unet_input_blocks_1_1_proj_in", 32, (32, 1, 1))
        | factors("lora_unet_input_blocks_1_0_in_layers_2", 32, (32, 3, 3))
        | factors("lora_unet_input_blocks_2_0_op", 32, (32, 3, 3))
        | factors("lora_unet_middle_block_2_emb_layers_1", 64, 128)
        | factors("lora_unet_output_blocks_3_1_transformer_blocks_0_ff_net_2", 32, 128)
        | factors("lora_te1_text_model_encoder_layers_0_mlp_fc1", 32, 32)
    )


@pytest.mark.parametrize("make", [old_diffusers_file, sdxl_file])
def test_unet_spellings_match_diffusers(make, write):
    parts, path = models.stable_diffusion_pipeline().components, write(make())
    del parts["safety_checker"]
    pipeline = diffusers.StableDiffusionXLPipeline(**parts, text_encoder_2=None, tokenizer_2=None)
    ours = deltas(modules(pipeline), path, type(pipeline))
    assert_close(ours, fused_by_diffusers(pipeline, path))


def test_each_text_encoder_gets_its_own_keys(write):
    first = models.stable_diffusion_pipeline().text_encoder
    second = transformers.CLIPTextModelWithProjection(first.config)
    one = factors(f"text_encoders.clip_l.transformer.{CLIP}.mlp.fc1", 32, 32)
    two = factors("lora_te2_text_model_encoder_layers_0_mlp_fc1", 32, 32)
    three = factors("text_encoders.t5xxl.transformer.a")
    components = {"text_encoder": first, "text_encoder_2": second, "text_encoder_3": small()}
    found = deltas(components, write(one | two | three))
    for name, tensors in zip(components, (one, two, three), strict=True):
        assert_close(list(found[name].values()), [product(tensors)])


def test_original_unet_names_that_diffusers_misreads(write):
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(block_out_channels=(32,) * 4, cross_attention_dim=8)
    tensors, expected = {}, {}
    for theirs, ours in {
        "input_blocks.1.0.in_layers.2": "down_blocks.0.resnets.0.conv1",
        "input_blocks.10.0.in_layers.2": "down_blocks.3.resnets.0.conv1",
        "output_blocks.2.1.conv": "up_blocks.0.upsamplers.0.conv",
        "output_blocks.5.2.conv": "up_blocks.1.upsamplers.0.conv",
    }.items():
        tensors |= (pair := factors(f"diffusion_model.{theirs}", 32, (32, 3, 3)))
        expected[f"{ours}.weight"] = product(pair)
    with torch.device("meta"):
        edits = LoraLibrary({"UNet": unet}).edits(parse_loras(write(tensors)))["UNet"]
    assert_close({k: (e.up @ e.down).view(32, 32, 3, 3) for k, e in edits.items()}, expected)


FLUX = {"double_blocks.0.img_attn.qkv": (96, 32), "double_blocks.0.txt_mlp.0": (128, 32)}
WAN = {
    "blocks.0.self_attn.q": (24, 24),
    "blocks.1.cross_attn.o": (24, 24),
    "blocks.1.ffn.0": (32, 24),
}
QWEN = {
    "transformer_blocks.0.attn.add_q_proj": (32, 32),
    "transformer_blocks.0.img_mod.1": (192, 32),
}
Z_IMAGE = {"layers.0.attention.qkv": (96, 32), "noise_refiner.0.attention.out": (32, 32)}
FLUX2 = {"double_blocks.0.txt_attn.qkv": (96, 32), "single_blocks.0.linear1": (288, 32)}
H3 = {"blocks.1.attn.qkv_proj": (96, 24), "blocks.0.mlp.fc1": (48, 24)}


@pytest.mark.parametrize(
    ("family", "make", "layers", "form"),
    [
        ("Flux", token_models.flux, FLUX, "kohya"),
        ("Flux", token_models.flux, FLUX, "comfy"),
        ("Flux2", lambda: token_models.flux("Flux2"), FLUX2, "kohya"),
        ("Wan", token_models.wan, WAN, "comfy"),
        ("QwenImage", token_models.qwen_image, QWEN, "kohya"),
        ("ZImage", token_models.z_image, Z_IMAGE, "kohya"),
        ("MiniMaxH3", token_models.h3, H3, "comfy"),
    ],
)
def test_original_transformer_names_match_diffusers(family, make, layers, form, write):
    model, tensors = make()[0], {}
    for layer, size in layers.items():
        name = (
            f"lora_unet_{layer.replace('.', '_')}"
            if form == "kohya"
            else f"diffusion_model.{layer}"
        )
        # diffusers loses the alpha of some of Z-Image's layers.
        tensors |= factors(name, *size, alpha=None if family == "ZImage" else 1.0)
    ours = deltas({type(model).__name__: model}, write(tensors))
    tuned = deepcopy(model)
    tuned.load_lora_adapter(getattr(loaders, f"{family}LoraLoaderMixin").lora_state_dict(tensors))
    tuned.fuse_lora()
    tuned.unload_lora()
    assert_close(ours, {type(model).__name__: difference(model, tuned)})


def test_flux_tensors_that_diffusers_drops(write):
    final = factors("diffusion_model.final_layer.adaLN_modulation.1", 64, 32)
    single = factors("diffusion_model.single_blocks.0.linear1", 224, 32)
    bias, norm = torch.randn(96), torch.randn(16)
    extra = {
        "diffusion_model.double_blocks.0.img_attn.qkv.diff_b": bias,
        "diffusion_model.double_blocks.0.txt_attn.norm.key_norm.scale.diff": norm,
    }
    expected = {
        "norm_out.linear.weight": product(final).roll(32, 0),
        "transformer_blocks.0.attn.norm_added_k.weight": norm,
        "single_transformer_blocks.0.proj_mlp.weight": product(single)[96:],
    }
    for index, part in enumerate("qkv"):
        rows = slice(32 * index, 32 * index + 32)
        expected[f"transformer_blocks.0.attn.to_{part}.bias"] = bias[rows]
        expected[f"single_transformer_blocks.0.attn.to_{part}.weight"] = product(single)[rows]
    components = {"transformer": token_models.flux()[0]}
    found = deltas(components, write(final | single | extra), diffusers.FluxPipeline)
    assert_close(found, {"transformer": expected})
    short = factors("diffusion_model.double_blocks.0.img_attn.qkv", 48, 32)
    with pytest.raises(InputError, match="differ in rows"):
        deltas(components, write(short | extra))


def test_differences_of_every_kind_of_wan_parameter(write):
    """The oracle is the converter of whole checkpoints."""
    model = diffusers.WanTransformer3DModel.from_config(
        models.wan_transformer().config, image_dim=8, added_kv_proj_dim=24
    )
    attention = [f"{a}_attn.{b}" for a in ("self", "cross") for b in (*"qkvo", "norm_q", "norm_k")]
    block = [*attention, "ffn.0", "ffn.2", "norm3", "modulation"]
    block += [f"cross_attn.{name}_img" for name in ("k", "v", "norm_k")]
    layers = [f"blocks.1.{name}" for name in block] + [f"img_emb.proj.{i}" for i in (0, 1, 3, 4)]
    layers += [f"{kind}_embedding.{i}" for kind in ("text", "time") for i in (0, 2)]
    layers += ["time_projection.1", "head.head", "head.modulation", "patch_embedding"]
    keys = {layer if "modulation" in layer else f"{layer}.weight": layer for layer in layers}
    state, tensors, expected = model.state_dict(), {}, {}
    for name, layer in single_file_utils.convert_wan_transformer_to_diffusers(keys).items():
        key = f"diffusion_model.{layer}.diff".replace("1.modulation.diff", "1.diff_m")
        tensors[key] = expected[name] = torch.randn_like(state[name])
        if name != (bias := name.replace(".weight", ".bias")) and bias in state:
            tensors[f"{key}_b"] = expected[bias] = torch.randn_like(state[bias])
    assert_close(deltas({"transformer": model}, write(tensors)), {"transformer": expected})


def test_the_row_order_of_a_named_adapter(write):
    config = token_models.h3()[0].config
    with torch.device("meta"):
        model = diffusers.MiniMaxH3Transformer3DModel.from_config(config, attention_head_dim=128)
    parts = ("lora_A.default", "lora_B.default")
    tensors = factors("blocks.0.attn.qkv_proj", 768, 24, parts, None)
    found = deltas({"transformer": model}, write(tensors))["transformer"]
    keys = product(tensors, 1).view(2, 3, 128, 24)[:, 1].flatten(0, 1)
    assert_close(found["transformer_blocks.0.attn.to_k.weight"], keys)


@pytest.mark.parametrize("keep", [slice(0, 2), slice(0, 0)])
def test_a_converter_that_loses_rows_is_not_trusted(keep, write):
    class Converter:
        @staticmethod
        def lora_state_dict(tensors, **_):
            down, up, *_ = tensors.values()
            return {"transformer.a.lora_A.weight": down, "transformer.a.lora_B.weight": up[keep]}

    with pytest.raises(InputError, match="match no layer"):
        deltas(
            {"transformer": nn.ModuleDict({"a": nn.Linear(6, 2)})}, write(factors("x")), Converter
        )


def test_choosing_the_component(write):
    experts = {"transformer": small(), "transformer_2": small()}
    path = write(factors("diffusion_model.a"))
    assert list(deltas(experts, path)) == ["transformer"]
    assert list(deltas(experts, {"path": path, "component": "transformer_2"})) == ["transformer_2"]
    with pytest.raises(InputError, match="Unknown component 'unet'"):
        deltas(experts, {"path": path, "component": "unet"})
    assert list(deltas(experts, write(factors("transformer_2.a")))) == ["transformer_2"]
    with pytest.raises(InputError, match="Set `component`"):
        deltas({"text_encoder": small(), "text_encoder_2": small()}, write(factors("a")))


def test_stacking_and_scaling(write):
    one, two, bias = factors("a"), factors("a", alpha=4.0), torch.randn(4)
    stack = [
        {"path": write(one | {"a.diff_b": bias}, "1.safetensors"), "scale": 0.5},
        {"path": write(two | {"a.diff_b": bias}, "2.safetensors"), "scale": -2},
        {"path": write(factors("b"), "3.safetensors"), "scale": 0},
    ]
    expected = {"a.weight": product(one, 0.25) + product(two, -4), "a.bias": -1.5 * bias}
    assert_close(deltas({"unet": small()}, stack), {"unet": expected})


# Refusals

ONES = torch.ones(4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (factors("lora_unet_x") | factors("lora_te_a"), r"2 of its 3 layers.*lora_te_a\.lora_up"),
        ({"a.lora_up.weight": None}, "no pair of factors"),
        ({"b.alpha": torch.tensor(1.0)}, "no pair of factors"),
        ({"a.lora_up.weight": torch.ones(4, 3)}, "do not multiply"),
        ({"a.lora_up.weight": ONES}, "do not multiply"),
        (factors("a", 6, 4), r"shape \[6, 4\], but a.weight has \[4, 6\]"),
        ({"a.diff": torch.ones(6, 4)}, "shape"),
        ({"b.diff_b": ONES}, "b.bias, which the model lacks"),
        ({"a.diff_b": ONES * torch.nan}, "NaN"),
        ({"a.alpha": torch.tensor(torch.inf)}, "inf times its rank"),
        ({"a.alpha": torch.tensor(1e30)}, "times its rank"),
        ({"a.alpha": ONES}, r"a.alpha is torch.float32 \[4\]"),
        ({"a.diff_b": ONES.to(torch.int8)}, "int8"),
        ({"a.lora_A.weight": torch.ones(2, 6)}, "holds both"),
        (factors("unet.a"), "both mean a.weight"),
        ({"a.dora_scale": torch.ones(5)}, "5 DoRA magnitudes, but 4 outputs"),
        ({"b.dora_scale": ONES}, "no pair of factors"),
        ({"b.hada_w1_a": ONES}, "no pair of factors"),
        ({"b.lokr_w1": ONES, "b.lokr_w2": ONES}, "not a matrix"),
        ({"b.lokr_w1": torch.ones(2, 2), "b.lokr_w2": torch.ones(2, 2)}, r"shape \[4, 4\]"),
        ({"a.lora_mid.weight": ONES}, "do not multiply"),
        ({"b.oft_blocks": ONES}, "OFT"),
        ({"b.set_weight": ONES}, "set_weight"),
        ({"a.base_layer.bias": ONES}, "1 of its tensors.*a.base_layer.bias"),
    ],
)
def test_tensors_that_are_refused(changes, message, write):
    tensors = {key: value for key, value in (factors("a") | changes).items() if value is not None}
    with pytest.raises(InputError, match=f"lora.safetensors.*{message}"):
        deltas({"unet": small()}, {"path": write(tensors), "scale": 0})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["b"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "rank 2, but the configuration says 4"),
        ({"lora_alpha": None}, "damaged"),
        ({"lora_alpha": float("nan")}, "times its rank"),
        ({"alpha_pattern": {"(": 1}}, "damaged"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "repeats too much"),
        ("", "damaged"),
        ("[]", "damaged"),
        ("{}", "adapter_config.json"),
        (None, "adapter_config.json"),
    ],
    ids=str,
)
def test_configurations_that_are_refused(config, message, tmp_path):
    save_lora(tmp_path, {"unet": small()}, form="peft")
    path = tmp_path / "adapter_config.json"
    path.write_text(
        json.dumps({"lora_alpha": 1} | config) if isinstance(config, dict) else config or ""
    )
    if config is None:
        path.unlink()
    with pytest.raises(InputError, match=message):
        deltas({"unet": small()}, tmp_path)


def test_files_that_are_refused(write, monkeypatch):
    def refused(path, message):
        with pytest.raises(InputError, match=message):
            deltas({"unet": small()}, path)

    refused(write({}), "no weights")
    refused(write(small().state_dict()), "3 tensors.*full checkpoint")
    path = write(factors("a"))
    for size in (path.stat().st_size - 1, 20, 0):
        os.truncate(path, size)
        refused(path, "truncated")
    monkeypatch.setattr(files, "MAX_TENSORS", 2)
    refused(write(factors("a")), "at most 2")
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    refused(path, "GiB")


def test_pickles_need_permission_and_hold_only_tensors(tmp_path):
    tensors, components = factors("a"), {"unet": small()}
    torch.save(tensors, tmp_path / "pytorch_lora_weights.bin")
    with pytest.raises(InputError, match="--allow-pickle"):
        deltas(components, tmp_path)
    found = deltas(components, tmp_path, allow_pickle=True)
    assert_close(found, {"unet": {"a.weight": product(tensors)}})
    torch.save(tensors | {"note": Path("x")}, tmp_path / "pytorch_lora_weights.bin")
    with pytest.raises(InputError, match="UnpicklingError"):
        deltas(components, tmp_path, allow_pickle=True)


def test_underscores_that_could_mean_two_layers(write):
    model = nn.ModuleDict({"x_a": nn.Linear(6, 4), "x": small()})
    assert list(deltas({"unet": model}, write(factors("x.a")))["unet"]) == ["x.a.weight"]
    with pytest.raises(InputError, match=r"could be x_a\.weight or x\.a\.weight"):
        deltas({"unet": model}, write(factors("lora_unet_x_a")))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.to(torch.float8_e4m3fn), "quantized"),
        (lambda model: model.add_adapter(peft.LoraConfig(target_modules=["to_q"])), "PEFT"),
        (lambda model: model.fuse_qkv_projections(), "unfuse_qkv_projections"),
    ],
)
def test_a_model_that_can_no_longer_be_edited(spoil, message, write):
    model = token_models.flux()[0]
    shelf = LoraLibrary({"transformer": model})
    loras = parse_loras(write(factors("transformer_blocks.0.attn.to_q", 32, 32)))
    assert shelf.edits(loras)
    spoil(model)
    with pytest.raises(InputError, match=message):
        shelf.edits(loras)


# Requests


def test_spellings_of_a_request():
    assert parse_loras(False) == parse_loras([]) == ()
    stack = [Path("a"), {"path": "b", "scale": 2, "name": "n"}, Lora("c", -1)]
    assert parse_loras(stack) == (Lora("a"), Lora("b", 2.0, "n"), Lora("c", -1.0))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((bad, "must be a path") for bad in (True, "", [["a"]], {"scale": 1})),
        *((Lora("a", bad), "`scale`") for bad in (float("nan"), float("inf"), 10**400, "1", True)),
        ({"path": "a", "scal": 1}, "Did you mean 'scale'"),
        ({"path": "a", "name": 1}, "`name`"),
        (["a"] * 17, "at most 16"),
    ],
)
def test_requests_that_are_refused(value, message):
    with pytest.raises(InputError, match=message):
        parse_loras(value)


def test_locating(tmp_path, write):
    folder = Lora(str(tmp_path))
    for path in (tmp_path / "missing", "a\0b", "a" * 5000):
        with pytest.raises(InputError, match="local file or folder"):
            locate(Lora(str(path)))
    with pytest.raises(InputError, match=r"no \.safetensors file"):
        locate(folder)
    assert write({}, "a.safetensors") == locate(folder)
    write({}, "b.safetensors")
    with pytest.raises(InputError, match=r"a\.safetensors, b\.safetensors"):
        locate(folder)
    assert write({}, "pytorch_lora_weights.safetensors") == locate(folder)


# The cache


def test_the_stamp_follows_files_and_scales(tmp_path):
    save_lora(tmp_path, {"unet": small()}, form="peft")
    first = stack_identity([Lora(str(tmp_path))])
    assert first == stack_identity([Lora(str(tmp_path / "adapter_model.safetensors"), name="x")])
    assert first != stack_identity([Lora(str(tmp_path), 0.5)])
    assert first != stack_identity([Lora(str(tmp_path), component="unet")])
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 2}')
    assert hash(first) != hash(stack_identity([Lora(str(tmp_path))]))


def test_a_file_that_is_overwritten_in_place(write):
    old, new = factors("a"), factors("a")
    path, other = write(old), write(new, "new.safetensors")
    shelf, loras, before = LoraLibrary({"unet": small()}), parse_loras(path), path.stat()
    held = files.read(path, None, False)[0].term.down
    shelf.edits(loras)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as stream:
            stream.write(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert held.equal(old["a.lora_down.weight"])
    assert shelf.edits(loras)["unet"]["a.weight"].down.equal(load_file(other)["a.lora_down.weight"])


@pytest.mark.parametrize(
    ("max_bytes", "count", "reads"), [(160, 9, "abcb"), (999, 2, "abcb"), (79, 9, "abacab")]
)
def test_the_least_recent_adapter_goes_first(max_bytes, count, reads, write, monkeypatch):
    seen, paths = [], {name: write(factors("a"), name) for name in "abc"}  # 80 bytes each
    monkeypatch.setattr(library, "MAX_ADAPTERS", count)
    monkeypatch.setattr(library, "read", lambda *a: seen.append(a[0].name) or files.read(*a))
    shelf = LoraLibrary({"unet": small()}, max_bytes=max_bytes)
    for name in "abacab":
        assert shelf.edits(parse_loras(paths[name]))
    assert "".join(seen) == reads


# Edits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_an_edit_rounds_once(dtype, order, monkeypatch):
    """Small whole numbers make float32 exact, and too long for 16 bits."""
    monkeypatch.setattr(edit, "CHUNK", 40)
    up, down, dense = (torch.randint(-99, 99, size).float() for size in ((7, 4), (4, 18), (7, 18)))
    change = LoraEdit.stack(
        [LoraTerm(1, up[:, :1], down[:1]), LoraTerm(1, up[:, 1:], down[1:]), LoraTerm(2, dense)]
    )
    weight = nn.Parameter(torch.randint(99, (7, 2, 3, 3)).to(dtype, memory_format=order))
    expected = (weight.double() + (up @ down + 2 * dense).view(7, 2, 3, 3)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        change.apply(weight)
    assert weight.equal(expected)
    assert change.nbytes == 4 * (28 + 72 + 126)
    assert change.to("meta").dense.is_meta


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0), (torch.bfloat16, 4 * edit.CHUNK)])
def test_temporaries_are_small(dtype, most):
    change = LoraEdit.stack([LoraTerm(1, torch.ones(2048, 2), torch.ones(2, 2048))])
    weight = torch.zeros(2048, 2048, dtype=dtype)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        change.apply(weight)
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.function_events) == most
    assert weight.eq(2).all()
