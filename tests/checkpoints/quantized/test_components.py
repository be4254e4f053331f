"""A pipeline's components from single files, under their makers' names."""

import re

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from omni_core import Omni, load_quantized, optimize
from omni_core.api import GgufFormat, InputError, QuantizedWeight
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.checkpoints.quantized.mapping import MappedFile
from omni_core.checkpoints.quantized.names import ConversionError, diffusers_names
from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.config.quantization import parse_quantization
from omni_core.config.settings import Settings
from omni_core.families.minimax_h3 import seeded as h3_seeded
from omni_core.families.qwen_image import seeded as qwen_image
from omni_core.families.z_image import seeded as z_image
from omni_core.internals import loading
from omni_core.weights.memory.pages import is_mapped
from support import h3
from support.hub import mock_hub
from support.quantized_files import (
    assert_same_values,
    formats_in,
    llama_cpp_tensors,
    round_like_gguf,
    write_gguf,
    write_language_model,
)
from support.single_files import WAN

PREFIX = "model.diffusion_model."
Z_IMAGE = {
    r"all_(final_layer|x_embedder)\.2-1": r"\1",
    "to_out.0": "out",
    "norm_([qk])": r"\1_norm",
}
Z_IMAGE |= {"to_q": "qkv"}
REQUEST = {"seed": 0, "num_inference_steps": 2, "width": 32, "height": 32}


def renamed(state, rules, prefix=""):
    """The tensors under their makers' names. Where a rule makes a `qkv`, the three are stacked."""
    tensors = {}
    for name, tensor in state.items():
        if "qkv" in rules.get("to_q", "") and re.search(r"\.to_[qkv]\.", name):
            if ".to_q." not in name:
                continue
            tensor = torch.cat([state[name.replace("to_q", f"to_{letter}")] for letter in "qkv"])
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        tensors[prefix + name] = tensor
    return tensors


def component_of(folder, name="transformer"):
    return getattr(diffusers.DiffusionPipeline.from_pretrained(folder), name)


@pytest.fixture(scope="module")
def z(tmp_path_factory):
    """A Z-Image folder, a GGUF file of its transformer, and the stock pipeline with its values."""
    folder = z_image.save_checkpoint(tmp_path_factory.mktemp("z"))
    stock = diffusers.DiffusionPipeline.from_pretrained(folder)
    tensors = renamed(round_like_gguf(stock.transformer, "Q8_0"), Z_IMAGE)
    file = write_gguf(tmp_path_factory.mktemp("file") / "z-Q8_0.gguf", tensors, "Q8_0", "lumina2")
    return folder, file, stock


def test_fused_rows_are_split_and_stay_mapped(z):
    folder, file, stock = z
    model = load_quantized(folder, "transformer", file=file)
    assert_same_values(model, stock.transformer.state_dict())
    assert formats_in(model)["layers.0.attention.to_k"] == "q8_0"
    assert is_mapped(model.layers[0].attention.to_k.quantized_blocks)


def test_optimize_gives_a_loaded_file_the_platforms_layout(z):
    folder, file, stock = z
    model = optimize(load_quantized(folder, "transformer", file=file), platform="cpu")
    assert model.layers[0].attention.to_k.format.stored == GgufFormat("Q8_0")
    assert_same_values(model, stock.transformer.state_dict())


def test_a_write_outlives_another_view_of_the_same_bytes(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(2**16))
    file = MappedFile(tmp_path / "zeros")
    written, other = (file.tensor(0, torch.float32, (2**14,)) for _ in range(2))
    written += 1
    del other
    assert written.eq(1).all()


@pytest.mark.parametrize("as_stable_diffusion_cpp", [False, True])
def test_wan_loads_with_either_converters_names_and_shapes(
    checkpoint, tmp_path, as_stable_diffusion_cpp
):
    stock = component_of(checkpoint("wan21"))
    tensors = renamed(round_like_gguf(stock, "Q4_0"), WAN, PREFIX * as_stable_diffusion_cpp)
    if as_stable_diffusion_cpp:
        folded = {name: t.flatten(0, 1) for name, t in tensors.items() if t.ndim in (3, 5)}
        tensors |= folded | {"first_stage_model.conv1.bias": torch.ones(3)}
    file = write_gguf(tmp_path / "wan.gguf", tensors, "Q4_0", "wan")
    model = load_quantized(checkpoint("wan21"), "transformer", file=file)
    assert_same_values(model, stock.state_dict())
    assert formats_in(model)["blocks.0.ffn.net.2"] == "q4_0"


def test_qwen_image_loads_from_a_file_whose_tensor_was_reshaped(tmp_path):
    folder = qwen_image.save_checkpoint(tmp_path / "model")
    stock = component_of(folder)
    tensors = renamed(round_like_gguf(stock, "Q8_0"), {}, PREFIX)
    name = f"{PREFIX}img_in.weight"
    shape = {f"comfy.gguf.orig_shape.{name}": list(tensors[name].shape)}
    tensors[name] = tensors[name].view(-1, 256)
    file = write_gguf(tmp_path / "q.gguf", tensors, "Q8_0", "qwen_image", shape)
    assert_same_values(load_quantized(folder, "transformer", file=file), stock.state_dict())


def test_minimax_h3_takes_a_file_whose_gate_comes_first(tmp_path):
    folder = h3_seeded.save(tmp_path / "model", references=False)
    stock = diffusers.MiniMaxH3Transformer3DModel.from_pretrained(folder / "transformer")
    state = round_like_gguf(stock, "Q8_0")
    state |= {name: t.roll(len(t) // 2, 0) for name, t in state.items() if "net.0.proj" in name}
    file = write_gguf(tmp_path / "h3.gguf", renamed(state, h3._TRANSFORMER), "Q8_0", "h3")
    quantization = {"method": "gguf", "gguf_model": str(file)}
    with Omni(str(folder), quantization=quantization, platform="reference") as omni:
        model = omni._stage.components["transformer"]
        assert_same_values(model, stock.state_dict())
        assert formats_in(model)["transformer_blocks.0.ff.net.0.proj"] == "q8_0"


@pytest.mark.parametrize(("family", "architecture"), [("wan", "t5encoder"), ("z", "qwen3")])
def test_a_text_encoder_loads_from_llama_cpps_names(checkpoint, z, tmp_path, family, architecture):
    folder = checkpoint("wan21") if family == "wan" else z[0]
    stock = component_of(folder, "text_encoder")
    state = round_like_gguf(stock, "Q8_0")
    state.pop("encoder.embed_tokens.weight", None)
    tensors = llama_cpp_tensors(renamed(state, {}, "model." * (family == "z")), architecture, 4)
    file = write_gguf(tmp_path / "encoder.gguf", tensors, "Q8_0", architecture)
    model = load_quantized(folder, "text_encoder", file=file)
    assert "q8_0" in formats_in(model).values()
    ids = torch.tensor([[1, 5, 3]])
    torch.testing.assert_close(model(ids)[0], stock(ids)[0])


@pytest.mark.parametrize("settings", [{}, {"offload": "layer"}, {"offload": "auto"}])
def test_a_stage_makes_the_picture_of_the_files_values(z, settings):
    folder, file, stock = z
    sizes = {key: REQUEST[key] for key in ("num_inference_steps", "width", "height")}
    expected = stock("a fox", generator=torch.Generator().manual_seed(0), **sizes).images[0]
    quantization = {"method": "gguf", "gguf_model": str(file)}
    with Omni(str(folder), quantization=quantization, **settings) as omni:
        picture = omni.generate("a fox", **REQUEST)[0].images[0]
        assert formats_in(omni._stage.components["transformer"])
    assert np.abs(np.asarray(picture, int) - np.asarray(expected, int)).mean() < 2


def test_a_file_goes_with_quantizing_another_component_and_replaces_a_download(
    z, monkeypatch, tmp_path
):
    folder, file, _ = z
    quantization = {"transformer": {"file": "some/files:Q8_0"}, "text_encoder": "int8"}
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.publish("some/model", folder)
        hub.publish("some/files", file.parent)
        with Omni("some/model", quantization=quantization) as omni:
            components = omni._stage.components
            assert "int8" in "".join(formats_in(components["text_encoder"]).values())
            assert "q8_0" in "".join(formats_in(components["transformer"]).values())
        assert not hub.asked_for("transformer/*.safetensors")


def test_a_plan_counts_the_files_bytes(z):
    folder, file, stock = z
    quantization = parse_quantization({"quantization": {"file": str(file)}})
    assert parse_quantization({"quantization": quantization.compact()}) == quantization
    skeleton = Checkpoint(str(folder), Settings(quantization=quantization), weights=False).skeletons
    parameters = list(skeleton["transformer"].parameters())
    assert all(parameter.is_meta for parameter in parameters)
    loaded = load_quantized(folder, "transformer", file=file)
    assert sum(p.nbytes for p in parameters) == sum(p.nbytes for p in loaded.parameters())
    assert sum(p.nbytes for p in parameters) < sum(p.nbytes for p in stock.transformer.parameters())


def test_a_file_for_something_else_is_refused(z, checkpoint, tmp_path):
    folder, file, stock = z
    lora = tmp_path / "lora.safetensors"
    save_file({f"layers.0.attention.to_q.lora_{x}.weight": torch.ones(2, 2) for x in "AB"}, lora)
    (cut := tmp_path / "cut.safetensors").write_bytes(lora.read_bytes()[:-4])
    language_model = write_language_model(tmp_path / "language.gguf")
    for model, quantization, message in [
        (folder, {"file": str(lora)}, "is a LoRA adapter"),
        (folder, {"file": str(cut)}, "truncated or damaged"),
        (folder, {"file": str(language_model)}, "is a language model or a text encoder"),
        (folder, {"text_encoder": {"file": str(language_model)}}, "architecture 'llama'"),
        (folder, {"text_encoder": {"file": str(file)}}, "weights of this Qwen3Model: it lacks"),
        (folder, {"transformr": {"file": str(file)}}, "transformer"),
        (folder, {"method": "int8", "file": str(file)}, "gguf"),
        (folder, "gguf", "name a file in it"),
        (checkpoint("flux"), {"file": str(file)}, "weights of this FluxTransformer2DModel"),
        (checkpoint("wan22"), {"file": str(file)}, "Say which of the pipeline's models"),
    ]:
        with pytest.raises(InputError, match=message):
            Omni(str(model), quantization=quantization)
    with pytest.raises(InputError, match="load_quantized"):
        optimize(stock, quantization={"file": str(file)})


@pytest.mark.parametrize(
    "change", [torch.neg, torch.t, lambda x: x + 1, lambda x: x.flip(1), lambda x: x[:, :1]]
)
def test_a_converter_that_does_more_than_move_rows_is_found_out(monkeypatch, change):
    def converter(model):
        return lambda tensors: {"weight": change(next(iter(tensors.values())))}

    monkeypatch.setattr(loading, "single_file_converter", converter)
    weight_format = GgufFormat("Q8_0")
    weight = QuantizedWeight(weight_format, (32, 32), {"blocks": torch.zeros(32, 34).byte()})
    tensors = {"theirs.weight": StoredTensor((32, 32), lambda: weight, weight_format)}
    with pytest.raises(ConversionError, match="not made of the rows"):
        diffusers_names(torch.nn.Linear(32, 32, bias=False), tensors)
