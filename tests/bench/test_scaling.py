"""The scaling benchmarks run, and a wrong output voids them. No time is asserted."""

import math
from dataclasses import replace

import numpy as np
import pytest

from omni_core.bench.scaling import (
    allgather,
    is_void,
    replicas,
    routing,
    streams,
    ulysses,
    worst_error,
)
from omni_core.cli import bench
from omni_core.cli.parser import build_parser
from omni_core.families.wan.benchmark_workloads import OFFLOAD, ulysses_workload
from omni_core.plugin import OmniError

pytestmark = pytest.mark.bench


def test_two_replicas_give_the_pictures_of_one(checkpoint):
    row = replicas.compare(str(checkpoint("ddpm")), "cpu", 1)
    assert row["error"] == 0
    assert list(row["measurements"]) == ["one replica", "two replicas"]


def test_routing_reaches_every_replica():
    rows = routing.measure("cpu", 1, counts=(2, 5))
    assert [row["error"] for row in rows] == [0] * 5
    assert all(list(row["ratios"]) == ["5 over 2"] for row in rows)


def test_every_token_of_64_streams_arrives_in_few_messages():
    rows = streams.measure("cpu", 1, steps=100)
    assert [row["error"] for row in rows] == [0] * 4
    assert [row["measurements"]["in a chunk"] for row in rows[:3]] == [(1, "tokens")] * 3
    # A worker's step has 32 tokens. Its heartbeats and its requests' replies count too.
    assert rows[0]["measurements"]["a worker's messages for each step"][0] < 3


@pytest.mark.parametrize("error", [0.1, math.nan])
def test_a_wrong_output_voids_the_figures(monkeypatch, capsys, error):
    row = {"title": "A", "measurements": {"b": (1, "ms")}, "ratios": {"c": 2}, "error": 0}
    monkeypatch.setattr(routing, "measure", lambda platform, rounds: [row])
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    arguments = build_parser().parse_args(["bench", "routing", "--debug"])
    assert bench.run(arguments) == 0
    assert "2.00x" in capsys.readouterr().out
    row["error"] = error
    with pytest.raises(OmniError, match="figures are void"):
        bench.run(arguments)
    assert "so this is void" in capsys.readouterr().out


def test_a_nan_after_a_good_output_is_the_worst_error():
    expected = np.ones(2)
    assert math.isnan(worst_error([expected, expected * math.nan, expected], expected))
    assert worst_error([expected, np.ones((2, 2))], expected) == math.inf


def test_the_benchmark_measures_half_on_each_rank():
    row = allgather.compare(replace(OFFLOAD, heads=2, layers=72), "cpu", 1)
    assert not is_void(row | {"max_error": 1e-12})
    # The heap and the layers outside the blocks add about 25 MiB to its 293.
    assert 0.45 < row["ratios"]["all-gather's host memory over the weights"] < 0.75


def test_the_benchmark_and_its_peer_give_one_ranks_output():
    model = {"num_attention_heads": 2, "ffn_dim": 64, "num_layers": 2, "text_dim": 32}
    row = ulysses.compare(ulysses_workload(model, (3, 8, 8)), "cpu", 1)
    assert row["error"] < 1e-5
    assert len(row["ratios"]) == 3
    # For each of its 24 tokens: the other head of 4 tensors in 2 blocks, and then the output.
    assert row["measurements"]["sent by each rank"] == (24 * (128 * 4 * 2 + 64) * 4 / 2**20, "MiB")
