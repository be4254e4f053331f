"""Stages that share the simulated device, and a text stage that has it to itself."""

import gc
import json

import pytest
import torch

from omni_core import Omni
from omni_core.api import Request
from omni_core.cli import main
from omni_core.stages.text.stage import TextStage
from omni_core.vae.tiled import tiling_of
from support import tiny

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

MIB = 2**20
CAPACITY = 512 * MIB
PICTURE = {"width": 16, "height": 16, "num_inference_steps": 1}


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """A full batch of its sequences would take 3 GiB."""
    folder = tmp_path_factory.mktemp("llama")
    return str(tiny.save_text_model(folder, max_position_embeddings=2**16))


def deploy_file(folder, *stages):
    entries = [{"stage_id": index, **stage} for index, stage in enumerate(stages)]
    (file := folder / "deploy.yaml").write_text(json.dumps({"dtype": "float32", "stages": entries}))
    return str(file)


def cache_bytes(stage):
    return stage.effective()["kv_cache_memory_bytes"]


def test_a_lone_text_stage_leaves_half_unless_it_is_told_otherwise(simulated, language_model):
    simulated.capacity = CAPACITY
    with Omni(language_model, dtype="float32") as omni:
        assert 0.45 * CAPACITY < cache_bytes(omni._stage) <= CAPACITY // 2
        with Omni(language_model, dtype="float32") as second:
            assert cache_bytes(second._stage) > CAPACITY // 8
    del omni, second
    gc.collect()
    keys = {"dtype": "float32", "gpu_memory_utilization": 0.8}
    held_by_other_tests = simulated.used
    with Omni(language_model, **keys) as omni, simulated.counting() as counts:
        omni.generate(["abc " * 600, "b"], max_tokens=3, top_p=0.9, temperature=1, seed=0)
        assert cache_bytes(omni._stage) > CAPACITY // 2
        # No estimate counts the scratch of a first-use check.
        assert counts.peak - held_by_other_tests <= 0.8 * CAPACITY + 4 * MIB
    with Omni(language_model, dtype="float32", max_model_len=32, max_num_seqs=2) as omni:
        assert cache_bytes(omni._stage) == 2 * 32 * (3 * 2 * 32 * 4)


def test_each_stage_gets_the_planned_share_in_either_order(
    simulated, language_model, checkpoint, tmp_path, capsys
):
    simulated.capacity = CAPACITY
    text = {"kind": "text", "model": language_model, "default_sampling_params": {"max_tokens": 2}}
    pictures = {"kind": "diffusion", "model": str(checkpoint("flux")), "offload": "auto"}
    pictures["default_sampling_params"] = PICTURE
    outcomes = []
    for stages in ((text, pictures), (pictures, text | {"inputs": []})):
        file = deploy_file(tmp_path, *stages)
        with Omni(deploy=file) as omni:
            by_kind = {stages[index]["kind"]: stage for index, stage in omni._stages.items()}
            planner = by_kind["diffusion"]._model._planner
            outcomes.append((cache_bytes(by_kind["text"]), planner.target))
            assert by_kind["diffusion"].plan.peak_bytes <= planner.target
            del by_kind, planner
    assert outcomes[0] == outcomes[1]

    assert main(["plan", file, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    planned_pictures, planned_text = report["stages"]
    cache, target = outcomes[0]
    estimate = planned_text["memory_estimate"]
    for_cache = (
        planned_text["memory_share_bytes"] - estimate["weight_bytes"] - estimate["working_bytes"]
    )
    assert 0 <= for_cache - cache < MIB
    assert target == planned_pictures["memory_share_bytes"]
    assert 16 * MIB < cache < CAPACITY - target
    assert [(device["device"], device["fits"]) for device in report["devices"]] == [
        ("simulated:0", True)
    ]


def test_a_stage_in_a_worker_gets_the_same_share(simulated, language_model, tmp_path, monkeypatch):
    simulated.capacity = CAPACITY
    monkeypatch.setenv("OMNI_SIMULATED_CAPACITY", str(CAPACITY))
    stage = {"kind": "text", "model": language_model}
    file = deploy_file(tmp_path, stage, stage | {"distributed_executor_backend": "mp"})
    with Omni(deploy=file) as omni:
        stages = omni.status()["stages"]
    here, in_worker = (each["effective"]["kv_cache_memory_bytes"] for each in stages)
    # Each has a simulated device of its own, of which it would take half without a share.
    assert CAPACITY // 8 < here == in_worker < CAPACITY // 3


def test_tiles_keep_within_a_share_where_no_offload_is_set(
    simulated, language_model, checkpoint, tmp_path
):
    simulated.capacity = 4 * CAPACITY
    pictures = {"kind": "diffusion", "model": str(checkpoint("flux")), "vae_tiling": True}
    pictures["default_sampling_params"] = PICTURE
    text = {"kind": "text", "model": language_model, "max_model_len": 32}
    ways = []
    for utilization in (0.1, 0.99):  # Its cache is tiny, so the device stays nearly empty.
        stages = text | {"gpu_memory_utilization": utilization}, pictures | {"inputs": []}
        with Omni(deploy=deploy_file(tmp_path, *stages)) as omni, simulated.hollow():
            stage = omni._stages[1]
            vae = stage.pipeline.vae
            request = Request(seed=0, options={"width": 256, "height": 256})
            with stage._model.serving(request), torch.no_grad():
                side = 256 // stage.pipeline.vae_scale_factor
                vae.decode(
                    torch.zeros(1, vae.config.latent_channels, side, side, device=vae.device)
                )
            ways += tiling_of(vae).calls
    assert ways[0] == "decoded whole"
    assert "bands" in ways[1]


def test_two_text_stages_start_even_if_no_estimate_can_be_made(
    simulated, language_model, tmp_path, monkeypatch
):
    simulated.capacity = CAPACITY
    monkeypatch.setattr(TextStage, "estimate_memory", lambda *_: 1 / 0)
    stage = {"kind": "text", "model": language_model}
    with Omni(deploy=deploy_file(tmp_path, stage, stage)) as omni:
        assert omni.generate("abc", max_tokens=2, ignore_eos=True, seed=1)[0].text
        assert all(stage.effective()["max_model_len"] >= 2048 for stage in omni._stages.values())


def test_the_estimate_of_a_step_covers_what_the_engine_takes(simulated, tmp_path, capsys):
    sizes = {"vocab_size": 2**15, "hidden_size": 64, "intermediate_size": 512}
    folder = str(tiny.save_text_model(tmp_path, max_position_embeddings=512, **sizes))
    keys = {"kind": "text", "model": folder, "max_num_seqs": 8, "max_num_batched_tokens": 512}
    file = deploy_file(tmp_path, keys | {"kv_cache_memory_bytes": "8MiB"})
    assert main(["plan", file, "--json"]) == 0
    estimate = json.loads(capsys.readouterr().out)["stages"][0]["memory_estimate"]
    before = simulated.used
    with Omni(deploy=file) as omni, simulated.counting() as counts, torch.no_grad():
        options = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "top_p": 0.9, "top_k": 0}
        omni.generate([letter * 100 for letter in "abcdefgh"], seed=0, **options)
    assert 0.7 < (counts.peak - before) / estimate["needed_bytes"] <= 1


def test_the_references_scratch_is_counted_where_it_runs(simulated, tmp_path, capsys):
    def needed_bytes():
        assert main(["plan", file, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["memory_estimate"]["needed_bytes"]

    folder = str(tiny.save_text_model(tmp_path, max_position_embeddings=2048))
    keys = {"kind": "text", "model": folder, "max_num_seqs": 8, "max_num_batched_tokens": 1024}
    file = deploy_file(tmp_path, keys | {"kv_cache_memory_bytes": "8MiB"})
    with_a_kernel, before = needed_bytes(), simulated.used
    with simulated.reference_only():
        with_the_reference = needed_bytes()
        with Omni(deploy=file) as omni, simulated.counting() as counts, simulated.hollow():
            omni.generate(["a" * 2040, *"bcdefgh"], max_tokens=6, ignore_eos=True, seed=0)
    assert with_a_kernel < counts.peak - before <= with_the_reference < 64 * MIB
