"""The scaling benchmarks run, and a wrong output voids them. No time is asserted."""

import math

import pytest

from omni_core.bench.scaling import replicas, routing
from omni_core.cli import bench
from omni_core.cli.parser import build_parser
from omni_core.plugin import OmniError

pytestmark = pytest.mark.bench


def test_two_replicas_give_the_pictures_of_one(checkpoint):
    row = replicas.compare(str(checkpoint("ddpm")), "cpu", 1)
    assert row["error"] == 0
    assert list(row["measurements"]) == ["one replica", "two replicas"]


def test_routing_reaches_every_replica():
    rows = routing.run("cpu", 1, counts=(2, 5))
    assert [row["error"] for row in rows] == [0] * 5
    assert all(list(row["ratios"]) == ["5 over 2"] for row in rows)


@pytest.mark.parametrize("error", [0.1, math.nan])
def test_a_wrong_output_voids_the_figures(monkeypatch, capsys, error):
    row = {"title": "A", "measurements": {"b": (1, "ms")}, "ratios": {"c": 2}, "error": 0}
    monkeypatch.setattr(routing, "run", lambda platform, rounds: [row])
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    arguments = build_parser().parse_args(["bench", "routing", "--debug"])
    assert bench.run(arguments) == 0
    assert "2.00x" in capsys.readouterr().out
    row["error"] = error
    with pytest.raises(OmniError, match="figures are void"):
        bench.run(arguments)
    assert "so this is void" in capsys.readouterr().out
