"""The suites for an accelerator, rehearsed at tiny sizes. Their times mean nothing here."""

import json

import pytest

import lanes
from omni_core.bench import device
from omni_core.bench.registry import select_suites
from omni_core.cli import main

pytestmark = pytest.mark.simulated

SUITES = [name for part in lanes.LANES["cuda"].parts for name in part.bench]


@pytest.fixture
def bench(simulated, monkeypatch, capsys):
    """Runs a suite as the lane does, and returns its exit code and its results."""
    monkeypatch.setattr(device, "_BURST_SECONDS", 0)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")

    def run(name):
        code = main(["bench", name, "--json", "--debug", "--rounds", "1"])
        return code, list(json.loads(capsys.readouterr().out)["cases"].values())

    return run


def test_the_cuda_lane_runs_every_suite_once():
    assert sorted(SUITES) == sorted(entry.name for entry in select_suites("device"))


@pytest.mark.parametrize("name", sorted(set(SUITES) - {"device-text"}))
def test_a_suite_runs_and_its_contenders_agree(bench, name):
    code, results = bench(name)
    assert code == 0
    assert results
    assert all(result["contenders"]["omni"]["kernels"] for result in results)


def test_decoding_is_timed_on_graphs_and_the_paged_kernel(bench):
    code, (alone, _) = bench("device-text")
    ours = alone["contenders"]["omni"]
    assert code == 0
    assert {"replayed", "simulated.paged_attention"} <= set(ours["kernels"])
    # In bfloat16: attention, the feed-forward, three norms and the head, but no embeddings.
    assert alone["weight_bytes"] == 2 * 128 * (2 * 128 + 2 * 64 + 3 * 128 + 3 + 256)
    least_seconds = alone["weight_bytes"] / alone["device_bytes_per_s"]
    assert alone["share_of_bandwidth"] == pytest.approx(least_seconds / ours["median_s"])
