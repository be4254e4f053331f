"""The Qwen Omni models' topology and recipes, resolved with no weights and no hardware."""

import json
from pathlib import Path

import pytest

from omni_core.cli import main
from omni_core.config.deploy.runnable import obstacles, refuse_unrunnable
from omni_core.plugin import Host, InputError
from omni_core.runtime import recognition
from support.deploy import backends, resolved

KINDS = ["text", "talker", "vocoder"]
THREE_STAGES = "+".join(KINDS)
TEXT_ALONE = {"0": {"kind": "text", "tensor_parallel_size": 2}}


@pytest.fixture(autouse=True)
def _in_a_folder_with_vllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    version = Host.version
    monkeypatch.setattr(Host, "version", lambda h, n: "0.35" if n == "vllm" else version(h, n))


def each(deployment, key):
    return [stage.values.get(key) for stage in deployment.stages]


def plan(capsys, *arguments):
    status = main(["plan", *arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (2 if report["cannot_run"] else 0)
    return report


@pytest.mark.parametrize(
    ("platform", "devices", "width", "caches"),
    [
        ("cuda", [[0], [1], [1]], None, True),
        ("rocm", [[0], [1], [1]], None, False),
        ("npu", [[0, 1], [2], [2]], 2, False),
        ("xpu", [[0, 1, 2, 3], [4], [4]], 4, False),
        ("cpu", [None] * 3, None, True),
    ],
)
def test_the_recipes_hold_the_production_contract(
    platform, devices, width, caches, capsys, monkeypatch
):
    monkeypatch.setattr(recognition, "kinds_of", None)  # It may reach the network.
    new, old = (plan(capsys, n, "--platform", platform) for n in ("qwen3-omni", "qwen2.5-omni"))
    for stages in (new["stages"], old["stages"]):
        assert [stage["kind"] for stage in stages] == KINDS
        assert [stage["enable_prefix_caching"] for stage in stages] == [caches, False, False]
        default = backends()[platform].defaults.get("enable_prefix_caching")
        source = f"the platform's default: {default.reason}" if default else "the core's default"
        assert stages[0]["sources"]["enable_prefix_caching"] == source
        assert (stages[0]["engine"], stages[1]["replayable"]) == ("embedded", False)
        assert stages[2]["enforce_eager"] is (True if platform == "rocm" else None)
        assert not any(stage["not_applying"] for stage in stages)
    thinker, _, vocoder = new["stages"]
    assert [stage["devices"] for stage in new["stages"]] == devices
    assert thinker["tensor_parallel_size"] == width
    assert list(vocoder["input_connectors"]["from_stage_1"]["extra"].values()) == [4, 25, 25]
    assert not old["cannot_run"]
    assert not new["cannot_run"]


def test_speech_refuses_vllm_and_the_remedies_work():
    deployment = resolved(None, THREE_STAGES, stage_overrides={"0": {"engine": "vllm"}})
    with pytest.raises(InputError, match=r"`engine: vllm`.*text stage alone on vLLM"):
        refuse_unrunnable(deployment)
    whole = {"0": {"tensor_parallel_size": 1, "devices": "0"}}
    refuse_unrunnable(resolved(None, "qwen3-omni", "npu", stage_overrides=whole))
    for alone in (
        resolved(None, THREE_STAGES, stage_overrides=TEXT_ALONE),
        resolved("pipeline: qwen3_omni_moe_thinker_only", THREE_STAGES, tensor_parallel_size=2),
    ):
        refuse_unrunnable(alone)
        assert (each(alone, "engine"), each(alone, "tensor_parallel_size")) == (["vllm"], [2])


@pytest.mark.parametrize("model_type", ["qwen3_omni_moe", "qwen2_5_omni"])
def test_a_folder_alone_gives_the_stages_that_it_has(model_type, capsys):
    Path("model").mkdir()
    for speaks, expected in ((True, KINDS), (False, KINDS[:1])):
        config = {"model_type": model_type, "enable_audio_output": speaks}
        Path("model/config.json").write_text(json.dumps(config))
        stages = plan(capsys, "model", "--platform", "rocm")["stages"]
        assert [stage["kind"] for stage in stages] == expected
        assert {stage["model"] for stage in stages} == {"model"}
        assert not any(stage["enable_prefix_caching"] for stage in stages)


def test_a_recipe_takes_another_checkpoint_and_a_stage_may_listen_before_it():
    assert each(resolved("qwen3-omni", "mine"), "model") == ["mine"] * 3
    stages = [{"stage_id": 0, "model": "transcribe"}, *({"stage_id": n} for n in (1, 2, 3))]
    deployment = resolved(f"stages: {stages}", THREE_STAGES)
    assert each(deployment, "kind") == ["transcribe", *KINDS]
    assert deployment.stages[1].values["engine"] == "embedded"


def test_a_talker_never_replays_or_caches_and_says_that_it_was_asked_to():
    deployment = resolved(None, THREE_STAGES, replayable=True, enable_prefix_caching=True)
    assert each(deployment, "replayable") == [True, False, None]
    assert each(deployment, "enable_prefix_caching") == [True, False, False]
    assert set(deployment.stages[1].not_applying) == {"replayable", "enable_prefix_caching"}
    assert not list(obstacles(deployment))
