"""The CI scripts: which lanes run, who gets which device, and what counts as a broken API."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import devices
import lanes
import releases
from support import plugin_source, run

EVERY = ["cpu", "cuda", "ipex", "npu", "rocm", "vllm", "xpu"]


@pytest.mark.parametrize(
    ("files", "needed"),
    [
        (["packages/omni-npu/src/omni_npu/probe.py", "docs/usage.md"], ["npu"]),
        (["packages/omni-triton/src/omni_triton/rope.py"], ["cuda", "rocm"]),
        (["packages/omni-xpu/pyproject.toml", "ci/arm"], ["cpu", "ipex", "xpu"]),
        (["ci/lanes/cuda.toml", "ci/reports/cuda.json"], ["cuda"]),
        (["packages/omni-core/src/omni_core/api/kernel.py"], EVERY),
        (["ci/vllm_platform/pyproject.toml"], ["vllm"]),
        (["pyproject.toml"], EVERY),
        (["README.md"], []),
        (None, EVERY),
    ],
)
def test_a_change_runs_the_lanes_that_it_touches(files, needed):
    assert lanes.touched_by(files) == needed


def test_a_hardware_lane_with_no_device_fails(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="1"), devices.leased("cuda", [sys.executable]):
        pass
    assert "This lane needs its device" in capfd.readouterr().err


def test_a_lane_masks_all_but_its_devices(install_plugin, monkeypatch, tmp_path):
    install_plugin("toy", plugin_source("toy", visibility_variable='"TOY_MASK"'))
    for name, value in {"OMNI_LANE_LOCKS": tmp_path, "TOY_MASK": "5,6", devices.MASK: ""}.items():
        monkeypatch.setenv(name, str(value))
    with devices.leased("toy", [sys.executable]) as count:
        assert (count, os.environ["TOY_MASK"], os.environ[devices.MASK]) == (1, "5", "TOY_MASK")


HOLD = """
import devices
with devices.lease("toy", ["0", "1", "GPU-a/b"]) as held:
    print(*held, flush=True)
    input()
"""


def test_concurrent_jobs_get_disjoint_devices_or_wait(tmp_path):
    environment = {"OMNI_LANE_LOCKS": str(tmp_path), "PYTHONPATH": str(lanes.ROOT / "ci/lib")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = []

    def start():
        jobs.append(subprocess.Popen([sys.executable, "-c", HOLD], env=environment, **pipes))
        return jobs[-1].stdout

    try:
        assert [start().readline(), start().readline()] == ["0 1\n", "GPU-a/b\n"]
        waiting = start()
        jobs[1].kill()
        assert waiting.readline() == "GPU-a/b\n"
    finally:
        for job in jobs:
            job.kill()
            job.communicate()


def test_each_worker_sees_one_device(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / "test_mask.py").write_text("""
import os, pathlib
SEEN = os.environ["TOY_MASK"]
def test_it(worker_id):
    pathlib.Path(worker_id).write_text(SEEN)
""")
    mask = {devices.MASK: "TOY_MASK", "TOY_MASK": "4,7", "PYTHONPATH": str(lanes.ROOT / "ci/lib")}
    command = [sys.executable, "-m", "pytest", "-p", "lane_plugin", "-n2", "--dist=each"]
    assert run(command, tmp_path, mask).returncode == 0
    assert [(tmp_path / worker).read_text() for worker in ("gw0", "gw1")] == ["4", "7"]


@pytest.mark.parametrize(
    ("file", "old", "new", "broken"),
    [
        ("kernels/attend.py", "    causal: bool", "    is_causal: bool", "causal"),
        ("api/platform.py", "def memory(", "def free_memory(", "Platform.memory"),
        ("api/kernel.py", "views: bool = False", "views: bool = True", "views"),
        ("plugin/record.py", "    priority: int\n", "    priority: int\n    more: int\n", "more"),
        ("kernels/segments.py", "def cut(", "def split(", None),
        ("api/kernel.py", "    proven: bool", "    more: int = 0\n    proven: bool", None),
    ],
)
def test_only_a_public_change_breaks_the_api(tmp_path, file, old, new, broken):
    core = lanes.ROOT / "packages/omni-core"
    changed = Path(shutil.copytree(core / "src", tmp_path / "omni-core/src"), "omni_core", file)
    assert old in changed.read_text()
    changed.write_text(changed.read_text().replace(old, new, 1))
    breaks = " ".join(releases.api_breaks(core, tmp_path / "omni-core"))
    assert broken in breaks if broken else not breaks
