"""`omni bench` runs as a command, and reports in both forms."""

import json

import pytest

from support import omni


@pytest.mark.bench
def test_bench_reports_a_table_and_json():
    done = omni("bench", "attention", "--rounds", 2, "--peers", "none", "--json")
    case = json.loads(done.stdout)["cases"]["attention"]
    eager, ours = case["contenders"]["eager"], case["contenders"]["omni"]
    assert ours["kernels"] == ["cpu.attention"]
    assert eager["error"] == 0 < ours["error"] < 1e-4
    assert len(ours["times_s"]) == len(eager["times_s"]) == 2
    assert case["against_eager"] == pytest.approx(eager["median_s"] / ours["median_s"])
    assert ours["peak_memory_bytes"] > 3 * 4096 * 1024 * 4
    assert "spread" in done.stderr
