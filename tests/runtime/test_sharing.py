"""How a device is divided among its stages, for a platform that is only a pair of numbers."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_core.api import MemoryEstimate
from omni_core.mesh.serialization import decode, encode
from omni_core.planning.shares import MemoryClaim, divide
from omni_core.runtime import sharing
from omni_core.runtime.sharing import DeviceSharing, with_share
from omni_core.stages.text.vllm_arguments import engine_arguments
from support.deploy import resolved
from support.text import SMOL

GIB = 2**30


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def device(free, total=24 * GIB):
    return SimpleNamespace(device_type="absent", memory=lambda: (free, total))


def whisper_and_vllm(keys=""):
    stages = resolved(f"""
stages:
  - {{stage_id: 0, kind: transcribe, model: openai/whisper-tiny}}
  - {{stage_id: 1, kind: text, model: {SMOL}, engine: vllm, {keys}}}
""").stages
    return stages[1], DeviceSharing(stages, {}).devices_of(1, 0, 0)


def utilization(stage, devices, platform):
    values = with_share(stage, devices, platform).values
    return engine_arguments(values, Path("model")).get("gpu_memory_utilization")


def claim(needed, preferred=0, useful=0):
    return MemoryClaim(
        MemoryEstimate(weight_bytes=needed, preferred_bytes=preferred, useful_bytes=useful)
    )


def test_vllm_takes_what_a_full_batch_needs_and_not_the_whole_card():
    stage, devices = whisper_and_vllm()
    full_batch = 64 * 8192 * (30 * 2 * 3 * 64 * 2)
    on_an_h100 = utilization(stage, devices, device(79 * GIB, 80 * GIB)) * 80 * GIB
    assert full_batch < on_an_h100 < full_batch + 4 * GIB
    # On a small card it leaves the margin, two processes' contexts and Whisper's share.
    assert utilization(stage, devices, device(7.4 * GIB, 8 * GIB)) == pytest.approx(0.714, abs=0.01)
    # vLLM refuses to start with less than its share free, as when another program is there.
    assert utilization(stage, devices, device(6 * GIB)) * 24 < 5
    assert decode(encode(devices)[0]) == devices  # As it goes to a Ray actor.


def test_what_the_user_gave_vllm_stands():
    stage, devices = whisper_and_vllm("gpu_memory_utilization: 0.3")
    assert utilization(stage, devices, device(23 * GIB)) == 0.3
    stage, devices = whisper_and_vllm("kv_cache_memory_bytes: 1GiB")
    values = with_share(stage, devices, device(23 * GIB)).values
    assert values["kv_cache_memory_bytes"] == GIB
    # vLLM then uses this only to check that so much is free, which its default would fail.
    assert values["gpu_memory_utilization"] < 0.2


def test_a_device_that_cannot_be_measured_leaves_the_stage_as_it_was(caplog):
    stage, devices = whisper_and_vllm()
    broken = SimpleNamespace(device_type="absent", memory=lambda: 1 / 0)
    assert with_share(stage, devices, broken) is stage
    assert "starts without a share" in caplog.text


@pytest.mark.parametrize(
    ("platform", "first", "second", "shared"),
    [
        ("cpu", "", "", {}),
        ("cuda", "", "devices: '1'", {}),
        ("cuda", "", "env: {CUDA_VISIBLE_DEVICES: '1'}", {}),
        (
            "cuda",
            "",
            "env: {CUDA_VISIBLE_DEVICES: '0'}",
            {(0, 0): ["cuda:0"], (1, 0): ["cuda:0"]},
        ),
        (
            "cuda",
            "devices: '2'",
            "devices: '1', env: {CUDA_VISIBLE_DEVICES: '3, 2'}",
            {(0, 0): ["cuda:2"], (1, 0): ["cuda:2"]},
        ),
        ("cuda", "", "", {(0, 0): ["cuda:0"], (1, 0): ["cuda:0"]}),
        ("cuda", "num_replicas: 2", "devices: '1'", {(0, 1): ["cuda:1"], (1, 0): ["cuda:1"]}),
        (
            "cuda",
            "engine: vllm, tensor_parallel_size: 2",
            "num_replicas: 2",
            {(0, 0): ["cuda:0", "cuda:1"], (1, 0): ["cuda:0"], (1, 1): ["cuda:1"]},
        ),
    ],
)
def test_only_stages_on_one_accelerator_are_estimated(monkeypatch, platform, first, second, shared):
    estimated = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(sharing, "estimate_of", lambda *args: (estimated.append(args), None))
    entries = [
        f"{{stage_id: {i}, kind: text, model: m, {keys}}}" for i, keys in enumerate((first, second))
    ]
    stages = resolved(f"stages: [{', '.join(entries)}]", on=platform).stages
    plan = DeviceSharing(stages, {})
    names = {
        (stage.stage_id, replica): [
            each.name for each in plan.devices_of(stage.stage_id, replica, 0)
        ]
        for stage in stages
        for replica in range(len(stage.replicas))
    }
    assert {key: each for key, each in names.items() if each} == shared
    assert len(estimated) == (2 if shared else 0)


@pytest.mark.parametrize(("chosen", "shared"), [("2", ["cuda:0"]), ("0", []), ("GPU-1a", [])])
def test_a_stages_devices_are_matched_with_those_that_the_caller_sees(monkeypatch, chosen, shared):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(sharing, "estimate_of", lambda *_: (None, None))
    stages = resolved(f"""
stages:
  - {{stage_id: 0, kind: text, model: m}}
  - {{stage_id: 1, kind: text, model: m, env: {{CUDA_VISIBLE_DEVICES: '{chosen}'}}}}
""").stages
    assert [each.name for each in DeviceSharing(stages, {}).devices_of(1, 0, 0)] == shared


def test_a_token_does_not_keep_a_stage_from_being_estimated():
    for variable, is_unknown in ("HF_TOKEN", False), ("HF_HOME", True):
        _, (shared,) = whisper_and_vllm(f"env: {{{variable}: x}}")
        assert shared.claims[1].is_unknown == is_unknown


def test_a_stage_without_an_estimate_leaves_the_others_their_shares():
    def first_share(other):
        claims = MemoryClaim(None), other
        shared = sharing.SharedDevice(name="gpu", claims=claims, position=0, processes=1)
        return shared.share(free=19.5 * GIB, total=20 * GIB) / GIB

    assert first_share(MemoryClaim(None)) == 18.5 / 2
    assert first_share(claim(2 * GIB, preferred=5 * GIB)) == 18.5 - 5
    assert first_share(claim(2 * GIB, preferred=18 * GIB)) == (18.5 - 2) / 2


def test_an_early_stage_leaves_later_ones_their_needs_beside_another_program():
    claims = (claim(2 * GIB, useful=math.inf), claim(5 * GIB))
    first = sharing.SharedDevice(name="gpu", claims=claims, position=0, processes=1)
    assert first.share(free=19.5 * GIB, total=20 * GIB) == 13.5 * GIB
    assert first.share(free=10 * GIB, total=20 * GIB) == 4 * GIB
    again = sharing.SharedDevice(
        name="gpu", claims=claims, position=0, processes=1, is_restart=True
    )
    assert again.share(free=14.5 * GIB, total=20 * GIB) == 13.5 * GIB


def test_weights_come_before_a_larger_cache_and_an_unknown_stage_gets_the_rest():
    text, pictures = claim(18, 20, 300), claim(3, 36, 36)
    assert divide([text, pictures], 80, 75) == [39, 36]
    assert divide([text, MemoryClaim(None)], 80, 75) == [20, 55]
    assert divide([text, MemoryClaim(None, fraction=0.5)], 80, 75) == [35, 40]


sizes = st.integers(0, 100)


@given(st.lists(st.builds(claim, sizes, sizes, sizes), min_size=1, max_size=5), st.integers(0, 500))
def test_shares_cover_the_needs_stay_within_the_device_and_ignore_the_order(claims, usable):
    shares = divide(claims, 500, usable)
    needs = [each.estimate.needed_bytes for each in claims]
    assert all(share >= need for share, need in zip(shares, needs, strict=True))
    assert sum(shares) <= max(usable, sum(needs))
    assert divide(claims[::-1], 500, usable)[::-1] == pytest.approx(shares, abs=1)
