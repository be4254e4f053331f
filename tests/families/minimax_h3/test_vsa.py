"""FastH3's sparse attention: the computation, the adapter, the V2 checkpoint and the refusals."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core import Omni, explain
from omni_core.api import InputError
from omni_core.cli import main
from omni_core.families.minimax_h3 import seeded, vsa
from omni_core.families.minimax_h3.vsa_tiles import BOXES, VsaLayout
from omni_core.integrations.explain import routes
from omni_core.kernels.platforms import open_platform
from support import error, h3
from support import vsa as oracle
from support.h3 import PROMPT, agree, expected, made
from support.vsa import CLIP

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded.save(tmp_path_factory.mktemp("h3"), references=False)


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    tensors = seeded.adapter_tensors(folder) | seeded.gate_tensors(folder)
    return seeded.save_adapter(tmp_path_factory.mktemp("vsa") / "a.safetensors", tensors)


@pytest.fixture(scope="module")
def dense(folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("dense") / "a.safetensors"
    return seeded.save_adapter(file, seeded.adapter_tensors(folder))


@pytest.fixture(scope="module")
def v2(folder, tmp_path_factory):
    return seeded.save_student(folder, tmp_path_factory.mktemp("v2") / "model")


@pytest.fixture(scope="module")
def four_steps(folder, dense):
    return expected(oracle.stock_pipeline(folder, 1, dense), num_inference_steps=4, **CLIP)


@pytest.fixture(scope="module")
def eight_steps(folder):
    return expected(oracle.stock_pipeline(folder, 2), num_inference_steps=8, **CLIP)


def ask(omni, **options):
    return made(omni.generate(PROMPT, seed=1, **CLIP | options)[0])


def calls_of(omni, operator):
    return sum(count for route, count in routes(omni).items() if route.operator == operator)


@pytest.mark.parametrize("platform", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("segments", "grid", "tile_size", "kept"),
    [
        ((70, 0, 5, 128), (5, 6, 9), 64, 3),
        ((1,), (8, 4, 4), 64, 1),
        ((), (3, 9, 2), 64, 3),
        ((300, 9), (5, 9, 9), 256, 2),
    ],
)
def test_it_matches_a_dense_mask_in_float64(platform, segments, grid, tile_size, kept, monkeypatch):
    monkeypatch.setattr(vsa, "_SCORES_AT_ONCE", 300)  # So that the scores come in several pieces.
    layout = VsaLayout.of(segments, grid, tile_size)
    generator = torch.Generator().manual_seed(0)
    tensors = 2 * torch.randn(4, 2, len(layout.slot_of_row), 3, 32, generator=generator)
    monkeypatch.setattr(vsa, "_CPU_TILED_ELEMENTS", tensors[0, :, :, :2].numel())  # Two of 3 heads.
    output = vsa.sparse_attention(open_platform(platform).apply, layout, kept, *tensors)
    tiles = oracle.tiles_of(segments, grid, BOXES[tile_size])
    assert error(output, oracle.attention(*tensors, *tiles, kept)) < 1e-5
    if kept < layout.video_tiles:
        assert error(output, oracle.attention(*tensors, *tiles, kept + 1)) > 0.01


def test_the_layout_is_read_from_the_denoisers_arguments():
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    positions, _, _, audio, text, *_ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(70, dtype=torch.long), 7, 10, 18, 37, (1, 2, 2), 2, 2, 0, ("first", "last")
    )
    layout = VsaLayout.of_sequence(positions, text, audio, 64)
    prefix, video = oracle.tiles_of((70, 90, 74), (7, 5, 9))
    rows = layout.row_of_slot.view(-1, 64).tolist()
    assert [tile[:n] for tile, n in zip(rows, layout.lengths, strict=True)] == prefix + video
    assert layout.prefix_tiles == len(prefix) == 6


def test_it_keeps_as_many_tiles_as_its_makers_do():
    for latent_frames, kept in ((37, 66), (107, 179)):  # 124 and 362 frames of 1344x768.
        layout = VsaLayout.of((), (latent_frames, 24, 42), 64)
        assert vsa.Sparsity(0.9).kept(layout.video_tiles) == kept
    assert vsa.Sparsity(0.9).kept(2) == 1
    assert [vsa.Sparsity(0.9, fixed_count=64).kept(tiles) for tiles in (8, 660)] == [8, 64]


def test_no_tensor_is_quadratic_at_full_size():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if function in (torch.ops.aten.bmm.default, torch.ops.aten._softmax.default):
                sizes.append(output.nbytes)
            return output

    layout = VsaLayout.of((256, 1206), (107, 24, 42), 64).to(torch.device("meta"))
    x = torch.empty(1, len(layout.slot_of_row), 56, 128, dtype=torch.bfloat16, device="meta")
    with Watch():
        vsa.sparse_attention(lambda call: call.input, layout, 179, x, x, x, x)
    assert max(sizes) <= 2**26 < 56 * len(layout.lengths) ** 2 * 4 / 10


@pytest.mark.parametrize(
    "settings",
    [
        {"diffusion_attention_backend": "FASTVIDEO_VSA"},
        {"platform": "reference", "offload": "module", "minimax_h3_adaln_offload": True},
    ],
)
def test_the_adapter_runs_sparse_in_every_main_block(folder, adapter, four_steps, settings):
    with Omni(folder, lora_path=adapter, **settings) as omni:
        assert agree(ask(omni), four_steps)
        assert calls_of(omni, "block_sparse_attention") == 4 * 2
        is_fused = calls_of(omni, "scaled_residual") > 0
        assert is_fused == ("platform" not in settings)
        assert "block_sparse_attention" in explain(omni)


def test_a_fixed_number_of_tiles_replaces_the_share(folder, adapter, dense, four_steps):
    three = expected(oracle.stock_pipeline(folder, 3, dense), num_inference_steps=4, **CLIP)
    assert not agree(three, four_steps)
    with Omni(folder, lora_path=adapter, fastvideo_vsa_topk=3, deploy="minimax-h3-stages") as omni:
        assert agree(ask(omni), three)


def test_v2_runs_its_own_schedule_and_sparsity(v2, eight_steps):
    with Omni(v2, offload="layer") as omni:  # The test of Ulysses runs it without offload.
        assert agree(ask(omni, num_inference_steps=8, flow_shift=10), eight_steps)
        assert calls_of(omni, "block_sparse_attention") == 8 * 2
        for options, message in [
            ({"num_inference_steps": 4}, "exactly 8 steps"),
            ({"flow_shift": 12}, "`flow_shift` of 10"),
            ({"input": h3.picture(0)}, "only the task t2va"),
            ({"lora": []}, "no LoRA"),
        ]:
            with pytest.raises(InputError, match=message):
                ask(omni, **options)


def test_ulysses_exchanges_the_gate(v2, eight_steps):
    with Omni(v2, ulysses_degree=2) as omni:
        assert agree(ask(omni), eight_steps)


def test_its_gates_are_quantized_with_the_other_layers(v2, eight_steps):
    with Omni(v2, quantization={"transformer": "int8"}, offload="module") as omni:
        gate = omni._stage.pipeline.transformer.transformer_blocks[0].attn.to_gate_compress
        assert gate.format_name == "int8"
        sound = ask(omni)[1]
        assert 0 < error(torch.from_numpy(sound), torch.from_numpy(eight_steps[1])) < 0.05
        assert calls_of(omni, "block_sparse_attention") == 8 * 2


def test_the_plan_counts_the_gates(folder, adapter, v2, capsys):
    def weight_bytes(*arguments):
        assert main(["plan", *map(str, arguments), "--json", "--dtype", "float32"]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["weight_bytes"]

    flags = "--diffusion-attention-backend", "FASTVIDEO_VSA", "--fastvideo-vsa-topk", 64
    with_gates = weight_bytes(folder) + 2 * 32 * 32 * 4
    assert weight_bytes(folder, "--lora-path", adapter, *flags) == weight_bytes(v2) == with_gates


def test_what_it_cannot_go_with_is_refused(folder, dense, adapter, v2, checkpoint, tmp_path):
    (tmp_path / "a.gguf").touch()
    file = {"transformer": {"file": str(tmp_path / "a.gguf")}}
    for model, settings, message in [
        (folder, {"attention_backend": "FASTVIDEO_VSA"}, "FASTVIDEO_VSA is only for a FastH3"),
        (folder, {"lora": dense, "fastvideo_vsa_topk": 4}, "this model is dense"),
        (checkpoint("wan"), {"attention_backend": "FASTVIDEO_VSA"}, "only for MiniMax-H3"),
        (folder, {"lora": adapter, "fastvideo_vsa_topk": 0}, "fastvideo_vsa_topk"),
        (folder, {"lora": adapter, "quantization": file}, "quantized file"),
        (v2, {"quantization": file}, "quantized file"),
        (v2, {"lora": adapter}, "takes no LoRA"),
        (v2, {"task_type": "ref2va"}, "no folder transformer_ref"),
    ]:
        with pytest.raises(InputError, match=message):
            Omni(model, **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schema_version": "v2"}, "`schema_version`"),
        ({"task": "ref2va"}, "`task`"),
        ({"guidance_scale": 3}, "`guidance_scale`"),
        ({"dmd_denoising_steps": [500, 999]}, "must fall"),
        ({"vsa_tile_size": 128}, "`vsa_tile_size`"),
        ({"vsa_sparsity": None}, "needs both"),
        ({"vsa_sparsity": None, "attention_backend": None}, "is VSA FastH3"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_is_refused(folder, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Omni(seeded.save_student(folder, tmp_path / "model", **changes))


def test_a_sparse_checkpoint_needs_every_gate_and_a_dense_one_none(folder, tmp_path):
    model = seeded.save_student(folder, tmp_path / "model")
    name = "transformer/diffusion_pytorch_model.safetensors"
    save_file(load_file(folder / name), model / name)
    with pytest.raises(InputError, match=r"lacks transformer_blocks\.0\.attn\.to_gate_compress"):
        Omni(model)
    stated = {"schema_version": "fasth3-inference-contract-v1", "dmd_denoising_steps": [999, 500]}
    (model / "fastvideo_inference.json").write_text(json.dumps(stated))
    with Omni(model) as omni:
        ask(omni, **h3.SMALL, num_inference_steps=2, flow_shift=12, audio_flow_shift=3)
        assert calls_of(omni, "block_sparse_attention") == 0
