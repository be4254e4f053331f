"""FastH3: recognition, checks, fusion, its schedule, and its table of refusals."""

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel

from omni_core import Omni, explain, optimize
from omni_core.api import InputError
from omni_core.config.lora import Lora
from omni_core.families.minimax_h3 import fasth3
from omni_core.families.minimax_h3 import seeded as minimax_h3_seeded
from omni_core.families.minimax_h3.seeded import adapter_tensors, gate_tensors, save_adapter
from support import h3
from support.device import device
from support.h3 import PROMPT, SMALL, agree, expected, made

pytestmark = pytest.mark.filterwarnings("ignore")

QUERY = "transformer_blocks.0.attn.to_q"
GATE = "transformer_blocks.{}.attn.to_gate_compress.set_weight"


def compact(mode, **dit):
    options = {"layer_options": {"dit": dit}} if dit else {}
    form = {"mode": mode, "components": ["dit", "text_encoder"], **options}
    return {"diffusion_offload_config": form}


COLUMNS = [
    ("none", {"enable_cpu_offload": False}),
    ("none", {"offload": "none"}),
    ("module", {"enable_cpu_offload": True}),
    ("module", compact("module")),
    ("layer", {"enable_layerwise_offload": True}),
    ("layer", {"enable_cpu_offload": True, "enable_layerwise_offload": True}),
    ("layer", compact("layer")),
    ("layer", {"diffusion_offload_config": {"mode": "layer", "components": ["text_encoder"]}}),
    ("distributed-layer", {"enable_distributed_layerwise_offload": True}),
    ("distributed-layer", compact("layer", weight_transfer="allgather")),
    ("distributed-layer", compact("layer", resident_layers=1)),
    ("Ref2VA", {"task_type": "ref2va"}),
    ("Ref2VA", {"task_type": "ref2va", "enable_cpu_offload": True}),
    ("Ref2VA", {"task_type": "combined", **compact("module")}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return minimax_h3_seeded.save(tmp_path_factory.mktemp("h3"))


@pytest.fixture(scope="module")
def dense(folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("dense") / "adapter_model.safetensors"
    return save_adapter(file, adapter_tensors(folder))


@pytest.fixture(scope="module")
def theirs(folder, dense):
    return expected(minimax_h3_seeded.load_stock(folder, dense), num_inference_steps=4, **SMALL)


@pytest.fixture(scope="module")
def fast(folder, dense):
    with Omni(folder, lora=dense.parent, offload="auto") as omni:
        yield omni


def ask(omni, **options):
    return omni.generate(PROMPT, seed=1, **SMALL | options)[0]


def denoiser(folder, dtype=torch.float32):
    return MiniMaxH3Transformer3DModel.from_pretrained(folder / "transformer", torch_dtype=dtype)


@pytest.mark.parametrize(("column", "settings"), COLUMNS)
def test_the_dense_row(folder, dense, theirs, column, settings):
    if column in ("none", "module"):
        with Omni(folder, lora_path=dense, **settings) as omni:
            assert omni.status()["stages"][0]["effective"]["offload"] == column
            assert agree(made(ask(omni)), theirs)
    else:
        with pytest.raises(InputError, match=f"Dense FastH3 is refused with {column}"):
            Omni(folder, lora_path=dense, **settings)


@pytest.mark.parametrize(("column", "settings"), COLUMNS[4:])
def test_the_vsa_row(folder, column, settings, tmp_path):
    """The cells that run are in test_vsa.py."""
    sparse = save_adapter(
        tmp_path / "a.safetensors", adapter_tensors(folder) | gate_tensors(folder)
    )
    with pytest.raises(InputError, match=f"VSA FastH3 is refused with {column}"):
        Omni(folder, lora_path=sparse, **settings)


def test_a_plan_never_chooses_layer_offload_for_it(fast):
    offloads = fast._stage._model._planner._candidates.automatic
    assert {offload.mode for offload in offloads} == {"none", "module"}


def test_from_a_native_snapshot_through_module_offload_to_mp4(folder, dense, theirs, tmp_path):
    native = h3.save_native(folder, tmp_path)
    with device() as gpu, Omni(native, platform="device", lora=dense, **compact("module")) as omni:
        first, second, pipeline = ask(omni), ask(omni), omni._stage.pipeline
        assert gpu.holds(pipeline.transformer) == gpu.holds(pipeline.text_encoder) == []
        assert "transformer: module offload, 2 loads" in explain(omni)
    assert agree(made(first), theirs)
    assert (mp4 := h3.mp4_of(first, tmp_path)) == h3.mp4_of(second, tmp_path)
    assert h3.described(mp4) == (64, 32, 22)
    with pytest.raises(InputError, match="refused with Ref2VA"):
        Omni(native / "Ref2VA", lora=dense)


def test_it_runs_as_three_stages(folder, dense, theirs):
    with Omni(folder, deploy="minimax-h3-stages", lora=dense, offload="module") as omni:
        assert agree(made(ask(omni)), theirs)


def test_the_denoiser_is_called_at_four_noise_levels(fast):
    seen = []
    with fast._stage.pipeline.transformer.register_forward_pre_hook(
        lambda module, args, kwargs: seen.append(1 - kwargs["timestep"]), with_kwargs=True
    ):
        ask(fast, num_inference_steps=4, guidance_scale=1, flow_shift=12, task="t2va")
    video, audio = [0.99992, 0.97283, 0.92308, 0.8], [0.99967, 0.89952, 0.75, 0.5]
    assert torch.allclose(torch.stack(seen).T, torch.tensor([video, audio]), atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_inference_steps": 5}, "exactly 4 steps"),
        ({"flow_shift": 5}, "`flow_shift` of 12"),
        ({"audio_flow_shift": 5}, "`audio_flow_shift` of 3"),
        ({"input": h3.picture(0)}, "only the task t2va"),
        ({"references": [h3.picture(0)]}, "only the task t2va"),
        ({"sampler": "heun"}, "Euler's method"),
        ({"lora": []}, "no LoRA with a request"),
    ],
)
def test_requests_that_it_was_not_trained_for_are_refused(fast, options, message):
    with pytest.raises(InputError, match=message):
        ask(fast, **options)


def test_it_is_fused_in_float32_and_only_once(folder, dense):
    model, tensors = denoiser(folder, torch.bfloat16), adapter_tensors(folder)
    layer = model.get_submodule(QUERY)
    up, down, whole = (tensors[f"{QUERY}.{k}"] for k in ("lora_B.weight", "lora_A.weight", "diff"))
    weight = (layer.weight.float() + up @ down + whole).bfloat16()
    bias = model.proj_out.bias + tensors["proj_out.diff_b"]
    fasth3.FastH3(dense).fuse(model)
    assert (layer.weight != weight).float().mean() < 0.01
    assert torch.equal(model.proj_out.bias, bias)
    with pytest.raises(InputError, match="already fused"):
        fasth3.FastH3(dense).fuse(model)


@pytest.mark.parametrize(
    ("metadata", "is_fast"),
    [
        ({"finetuned_model": "fastvideo/x-FASTH3"}, True),
        ({"base_model": None}, True),
        ({"base_model": "someone/else"}, False),
        ({"finetuned_model": "someone/FastH3"}, False),
        ({"finetuned_model": "FastVideo/FastWan"}, False),
        ({"finetuned_model": None}, False),
        ({"format": "fastvideo-lora-v1"}, False),
    ],
)
def test_only_its_metadata_makes_a_file_fasth3(folder, metadata, is_fast, tmp_path):
    file = save_adapter(tmp_path / "fasth3.safetensors", adapter_tensors(folder), **metadata)
    assert (fasth3.find([Lora(str(file))]) is not None) == is_fast


def test_it_never_loads_as_an_ordinary_lora(folder, dense, checkpoint):
    with pytest.raises(InputError, match="It is a FastH3 adapter"):
        optimize(denoiser(folder), lora=dense)
    with pytest.raises(InputError, match="It is a FastH3 adapter"):
        Omni(checkpoint("wan"), lora=dense)
    with Omni(folder) as omni, pytest.raises(InputError, match="It is a FastH3 adapter"):
        ask(omni, lora=dense)
    for lora, message in (([dense, dense], "alone"), ({"path": dense, "scale": 0.5}, "scale 1")):
        with pytest.raises(InputError, match=message):
            Omni(folder, lora=lora)


@pytest.mark.parametrize(
    ("added", "dropped", "metadata", "message"),
    [
        ({f"{QUERY}.alpha": torch.ones(1)}, None, {}, "unknown tensor"),
        ({"nowhere.diff": torch.ones(1)}, None, {}, "unknown tensor nowhere.diff"),
        ({f"{QUERY}.diff_b": torch.ones(32)}, None, {}, "unknown tensor"),
        ({f"{QUERY}.set_weight": torch.ones(32, 32)}, None, {}, "unknown tensor"),
        ({GATE.format(0): torch.ones(32, 32)}, None, {}, "lacks the gate transformer_blocks.1"),
        ({GATE.format(2): torch.ones(32, 32)}, None, {}, "unknown tensor"),
        ({GATE.format(0): torch.ones(32, 8)}, None, {}, "wrong shape"),
        ({}, f"{QUERY}.lora_A", {}, "unpaired tensor"),
        ({f"{QUERY}.lora_B.weight": torch.ones(32, 3)}, None, {}, "wrong shape"),
        ({f"{QUERY}.diff": torch.ones(1, 32)}, None, {}, "wrong shape"),
        ({}, None, {"low_rank_tensors": "1"}, "`low_rank_tensors`"),
        ({}, None, {"diff_tensors": None}, "`diff_tensors`"),
        ({}, None, {"set_weight_tensors": "2"}, "`set_weight_tensors`"),
        ({}, "transformer_blocks.1.", {}, "no edit for the block transformer_blocks.1"),
        ({f"{QUERY}.diff": torch.full((32, 32), torch.nan)}, None, {}, "not finite"),
    ],
)
def test_a_damaged_adapter_is_refused(folder, added, dropped, metadata, message, tmp_path):
    tensors = {k: v for k, v in adapter_tensors(folder).items() if not dropped or dropped not in k}
    file = save_adapter(tmp_path / "a.safetensors", tensors | added, **metadata)
    with pytest.raises(InputError, match=message):
        fasth3.FastH3(file).fuse(denoiser(folder))


def test_one_that_does_not_fit_is_refused_before_weights_load(folder, tmp_path, monkeypatch):
    tensors = adapter_tensors(folder) | {f"{QUERY}.diff": torch.ones(1, 32)}
    monkeypatch.setattr("omni_core.families.minimax_h3.checkpoint.load_model", None)
    with pytest.raises(InputError, match="wrong shape"):
        Omni(folder, lora=save_adapter(tmp_path / "a.safetensors", tensors))
