"""The suites for models of real width run, shrunk, and their contenders agree."""

import pytest

from omni_core.bench.real_size import lineup
from omni_core.bench.registry import select_suites
from omni_core.bench.suite import SuiteRun
from omni_core.families.stable_diffusion.benchmark_unet import UNET


def run_small(name, models=None):
    suite, workloads = select_suites(name)[0].load()
    small = [model._replace(small=True) for model in models or workloads]
    run = SuiteRun(name=name, platform="cpu", threads=1, rounds=2, workloads=small)
    return suite, list(suite.run(run))


@pytest.mark.bench
def test_each_familys_blocks_run_on_every_contender():
    suite, results = run_small("blocks")
    assert len(results) == 3
    for result in results:
        rows = result["contenders"]
        assert suite.fault("blocks", result) is None
        assert "cpu.int8_gemm" in rows["omni int8"]["kernels"]
        assert rows["omni int8"]["weight_bytes"] < 0.3 * rows["eager"]["weight_bytes"]
        for name, row in rows.items():
            if "skipped" in row:
                assert row["skipped"].startswith(("needs ", "these instructions")), name
            else:
                assert (row["error"] > 1e-4) == (row["precision"] != "float32"), name
                assert row["error"] < 0.1, name
        assert "against eager" in suite.table(result)


@pytest.mark.bench
def test_the_unet_runs_and_a_missing_peer_is_reported():
    suite, (result,) = run_small("sd-unet", [UNET])
    rows = result["contenders"]
    assert suite.fault("sd-unet", result) is None
    assert "cpu.convolution" in rows["omni"]["kernels"]
    assert "stable-diffusion.cpp Q8_0  skipped: " in suite.table(result)


@pytest.mark.parametrize(
    ("precision", "error", "is_void"),
    [("float32", 1e-3, True), ("int8", 1e-3, False), ("int8", float("nan"), True)],
)
def test_a_wrong_output_voids_the_result(precision, error, is_void):
    row = {"engine": "omni", "precision": precision, "error": error}
    assert bool(lineup.wrong_output("blocks", {"contenders": {"omni": row}})) == is_void
