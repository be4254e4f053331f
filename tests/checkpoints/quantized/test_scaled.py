"""FP8, NVFP4 and int8 in safetensors, in each maker's layout as restated here.

test_makers.py checks the same layouts against the makers' own packages, in a slow lane.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core import Omni, load_quantized
from omni_core.api import InputError, Int8Format
from support.quantized_files import FP4_VALUES, assert_same_values, formats_in
from support.tiny import edit_json, save_text_model

FP8 = torch.float8_e4m3fn
LAYER = "model.layers.0.mlp.down_proj"
ROWS, COLUMNS = 32, 96


def modelopt(algorithm, **details):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **details}


def compressed(stored_as, weights, **changes):
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8} | weights}}
    return config | {"format": stored_as, "config_groups": groups} | changes


def comfy(**description):
    return {"comfy_quant": torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)}


def fp8(scale_name="weight_scale", scale_shape=(), block=(ROWS, COLUMNS), **others):
    """The tensors of a layer, and the values that they stand for."""
    values, scale = torch.randn(ROWS, COLUMNS).to(FP8), torch.rand(scale_shape) + 0.5
    grid = scale.view(-(-ROWS // block[0]), -1)
    spread = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return {"weight": values, scale_name: scale, **others}, values.float() * spread[:ROWS, :COLUMNS]


def nvfp4(maker, **others):
    codes = torch.randint(16, (ROWS, COLUMNS), dtype=torch.uint8)
    scales, whole = (torch.rand(ROWS, COLUMNS // 16) + 0.5).to(FP8), torch.tensor(0.3)
    combined = scales.float() / whole if maker == "compressed" else scales.float() * whole
    expected = FP4_VALUES[codes.long()] * combined.repeat_interleave(16, 1)
    even, odd = codes[:, 0::2], codes[:, 1::2]
    if maker == "compressed":
        tensors = {"weight_packed": odd << 4 | even, "weight_global_scale": whole[None]}
    else:
        packed = even << 4 | odd if maker == "comfy" else odd << 4 | even
        tensors = {"weight": packed, "weight_scale_2": whole}
    if maker == "comfy":
        row, column = torch.meshgrid(torch.arange(ROWS), torch.arange(6), indexing="ij")
        tiled = torch.zeros(128 * 8)
        tiled[512 * (column // 4) + 16 * (row % 32) + 4 * (row // 32) + column % 4] = scales.float()
        scales = tiled.view(128, 8).to(FP8)
    return tensors | {"weight_scale": scales} | others, expected


def int8(rotation, **description):
    values, scale = torch.randint(-127, 128, (ROWS, COLUMNS), dtype=torch.int8), torch.rand(ROWS, 1)
    tensors = {"weight": values, "weight_scale": scale}
    expected = Int8Format(rotation).rotate(values.float()) * scale
    return tensors | comfy(format="int8_tensorwise", **description), expected


def plain_cast():
    values = torch.randn(ROWS, COLUMNS).to(FP8)
    return {"weight": values}, values.float()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), intermediate_size=COLUMNS)


@pytest.fixture
def save(original, tmp_path):
    """Saves the model with one layer replaced. Without a config, it is a file by itself."""

    def save(layer, config, metadata=None):
        folder = shutil.copytree(original, tmp_path / "model")
        tensors = load_file(original / "model.safetensors")
        del tensors[f"{LAYER}.weight"]
        tensors |= {f"{LAYER}.{name}": tensor for name, tensor in layer.items()}
        file = folder / "model.safetensors" if config else tmp_path / "single.safetensors"
        save_file(tensors, file, metadata)
        if config and "quantization" in config:
            (folder / "hf_quant_config.json").write_text(json.dumps(config))
        elif config:
            edit_json(folder / "config.json", quantization_config=config)
        return {"model": folder, "file": None if config else file}

    return save


ONE = torch.ones(())
IN_HEADER = {"_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "nvfp4"}}})}


@pytest.mark.parametrize(
    ("make", "config", "metadata", "format_name"),
    [
        (lambda: fp8(input_scale=ONE), modelopt("FP8"), None, "fp8"),
        (lambda: fp8(), {"quantization": {"quant_algo": "FP8"}}, None, "fp8"),
        (
            lambda: fp8(scale_shape=(2, 1, 6, 1), block=(16, 16)),
            modelopt("FP8_PB_WO", group_size=16),
            None,
            "grouped_fp8",
        ),
        (lambda: nvfp4("modelopt", input_scale=ONE), modelopt("NVFP4"), None, "nvfp4"),
        (
            lambda: fp8(scale_shape=(ROWS, 1), block=(1, COLUMNS)),
            compressed("float-quantized", {"strategy": "channel"}),
            None,
            "fp8",
        ),
        (
            lambda: nvfp4("compressed"),
            compressed("nvfp4-pack-quantized", {"num_bits": 4}),
            None,
            "nvfp4",
        ),
        (
            lambda: fp8("weight_scale_inv", (2, 2), block=(24, 64)),
            {"quant_method": "fp8", "weight_block_size": [24, 64]},
            None,
            "grouped_fp8",
        ),
        (lambda: fp8("scale_weight", scaled_fp8=torch.zeros(2).to(FP8)), None, None, "fp8"),
        (lambda: fp8(**comfy(format="float8_e4m3fn")), None, None, "fp8"),
        (plain_cast, None, None, "fp8"),
        (lambda: nvfp4("comfy", **comfy(format="nvfp4")), None, None, "nvfp4"),
        (lambda: nvfp4("comfy"), None, IN_HEADER, "nvfp4"),
        (lambda: int8(1), None, None, "int8"),
        (lambda: int8(16, convrot=True, params={"convrot_groupsize": 16}), None, None, "int8"),
    ],
)
def test_each_layout_is_read_exactly(original, save, make, config, metadata, format_name):
    layer, values = make()
    model = load_quantized(**save(layer, config, metadata))
    assert formats_in(model) == {LAYER: format_name}
    expected = load_file(original / "model.safetensors") | {f"{LAYER}.weight": values}
    assert_same_values(model, expected)


def without(name, layer):
    return {key: tensor for key, tensor in layer[0].items() if key != name}, None


REWORKED = {"quantization_config": "{}"}
AMBIGUOUS = "does not say how its NVFP4 weights are laid out"


@pytest.mark.parametrize(
    ("make", "config", "metadata", "message"),
    [
        (lambda: nvfp4("modelopt"), None, None, AMBIGUOUS),
        (lambda: nvfp4("modelopt"), modelopt("NVFP4"), REWORKED, AMBIGUOUS),
        (lambda: nvfp4("comfy"), None, IN_HEADER | REWORKED, AMBIGUOUS),
        (lambda: nvfp4("comfy"), modelopt("NVFP4"), None, r"have the shape \[128, 8\]"),
        (lambda: without("weight_scale_2", nvfp4("comfy")), None, IN_HEADER, "is missing"),
        (plain_cast, modelopt("FP8"), None, "its weight_scale is missing"),
        (lambda: fp8(pre_quant_scale=torch.ones(COLUMNS)), modelopt("FP8"), None, "not apply"),
        (lambda: fp8(smooth=ONE), modelopt("FP8"), None, r"down_proj\.smooth, which .* not apply"),
        (fp8, modelopt("W4A8_AWQ"), None, "by ModelOpt as W4A8_AWQ"),
        (fp8, compressed("float-quantized", {}, transform_config={"a": 1}), None, "compressed-t"),
        (fp8, {"quant_method": "fp8", "weight_block_size": [0]}, None, "config .* is damaged"),
        (lambda: fp8(scale_shape=(2, 6), block=(16, 16)), None, None, "do not say which weights"),
        (lambda: fp8(weight_scale=torch.ones(32, 3).byte()), None, None, "as the MX formats"),
        (lambda: fp8(weight=torch.ones(32, 96).to(torch.float8_e5m2)), None, None, "e5m2"),
        (lambda: fp8(weight=torch.ones(32, 64).to(FP8)), None, None, r"must have \[32, 96\]"),
        (lambda: fp8(**comfy(format="mxfp8")), None, None, "as 'mxfp8'"),
        (lambda: fp8(**comfy(format="nvfp4")), None, None, "is said to be nvfp4"),
        (lambda: fp8(comfy_quant=torch.ones(3).byte()), None, None, "JSON"),
        (lambda: int8(1, smoothing=2), None, None, "'smoothing', which omni cannot honour"),
        (lambda: int8(1, convrot=True, convrot_groupsize=8), None, None, "groups of 8"),
        (lambda: int8(1, convrot=True), None, None, "groups of 256, so it cannot have 96"),
        (lambda: without("comfy_quant", int8(1)), None, None, "torch.int8"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(save, make, config, metadata, message):
    saved = save(make()[0], config, metadata)
    quantization = saved["file"] and {"file": str(saved["file"])}
    with pytest.raises(InputError, match=message):
        Omni(str(saved["model"]), quantization=quantization)


def test_the_engine_runs_a_quantized_folder_and_a_head_that_is_stored_apart(save):
    layer, _ = fp8()
    folder = save(layer, modelopt("FP8"))["model"]
    edit_json(folder / "config.json", tie_word_embeddings=True)
    stored = load_file(folder / "model.safetensors")
    with Omni(str(folder)) as omni:
        model = omni._stage.components["model"]
        assert list(formats_in(model)) == [LAYER]
        assert torch.equal(model.lm_head.weight, stored["lm_head.weight"])
        assert omni.generate("abc", max_tokens=4, ignore_eos=True)[0].text


@pytest.mark.parametrize("component", ["transformer", "text_encoder"])
def test_a_pipelines_own_folder_may_be_quantized(checkpoint, tmp_path, component):
    folder = shutil.copytree(checkpoint("flux"), tmp_path / "model")
    (file,) = (folder / component).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = next(name for name in tensors if name.endswith(("to_q.weight", "q_proj.weight")))
    tensors |= {name: (8 * tensors[name]).to(FP8), f"{name}_scale": ONE / 8}
    save_file(tensors, file)
    edit_json(folder / component / "config.json", quantization_config=modelopt("FP8"))
    with Omni(str(folder)) as omni:
        assert len(formats_in(omni._stage.components[component])) == 1
        assert omni.generate("a", num_inference_steps=1, width=32, height=32)[0].images
