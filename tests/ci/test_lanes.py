"""The CI scripts: which lanes run, and who gets which device."""

import os
import subprocess
import sys

import pytest

import devices
import lanes
from support import plugin_source, run

EVERY = ["cuda", "npu", "rocm", "xpu"]
QUICK = {"cpu", *EVERY, "simulated"}
CORE = "packages/omni-core/src/omni_core"


@pytest.mark.parametrize(
    ("files", "needed"),
    [
        (["packages/omni-npu/src/omni_npu/probe.py", "docs/README.md"], ["npu"]),
        (["packages/omni-triton/src/omni_triton/rope.py"], ["cuda", "rocm"]),
        (["packages/omni-xpu/pyproject.toml", "ci/arm"], ["xpu"]),
        (["packages/omni-cuda/lane.toml", "ci/reports/cuda.json"], ["cuda"]),
        (["packages/omni-core/src/omni_core/api/kernel.py"], EVERY),
        (["ci/vllm_platform/pyproject.toml"], []),
        (["pyproject.toml"], EVERY),
        (["README.md"], []),
        (None, EVERY),
    ],
)
def test_a_change_runs_the_hardware_lanes_that_it_touches(files, needed):
    assert lanes.device_lanes_for(files) == needed


@pytest.fixture
def repository(tmp_path):
    """A checkout whose only commit is recorded as the last on which each lane passed."""
    for name in ("packages/omni-cpu/csrc/simd.h", "ci/arm"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("as it passed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Pass"], ["rev-parse", "HEAD"]):
        done = run([*git, *arguments], tmp_path, {})
        assert done.returncode == 0, done.stderr
    (tmp_path / lanes.LAST_PASSES).mkdir()
    for name in lanes.LANES:
        (tmp_path / lanes.LAST_PASSES / name).write_text(done.stdout)
    return tmp_path


@pytest.mark.parametrize(
    ("file", "slow"),
    [
        ("README.md", set()),
        (f"{CORE}/server/chat.py", set()),
        ("packages/omni-cpu/csrc/simd.h", {"arm", "sanitize"}),
        ("ci/arm", {"arm"}),
        (f"{CORE}/server/realtime/events.py", {"clients"}),
        (f"{CORE}/runtime/executors/cluster/new.py", {"ray"}),
        (f"{CORE}/internals/ray_settings.py", {"ray"}),
        (f"{CORE}/internals/vllm.py", {"vllm"}),
        (f"{CORE}/mesh/channel.py", {"ranks", "vllm"}),
        (f"{CORE}/distributed/hsdp.py", {"ranks"}),
        (f"{CORE}/kernels/new.py", {"compile"}),
        (f"{CORE}/stages/diffusion/outputs.py", {"sweep"}),
        (f"{CORE}/internals/pipeline_source.py", {"sweep"}),
        ("ci/pins.txt", {"architectures", "sweep"}),
        (f"{CORE}/families/wan/benchmark.py", {"bench"}),
        (f"{CORE}/stages/text/vllm_host.py", {"vllm"}),
        ("packages/omni-npu/pyproject.toml", {"install"}),
        ("packages/omni-core/pyproject.toml", {"floors", "install"}),
        ("packages/omni-triton/lane.toml", {"triton"}),
        ("ci/lanes/ray.toml", {"ray"}),
        (f"{lanes.LAST_PASSES}/ray", {"ray"}),  # It then names no commit that git knows.
    ],
)
def test_a_slow_lane_is_due_when_its_paths_differ_from_its_last_pass(repository, file, slow):
    (repository / file).parent.mkdir(parents=True, exist_ok=True)
    (repository / file).write_text("changed")
    assert set(lanes.due_lanes(repository)) == QUICK | slow


def test_a_slow_lane_that_has_never_passed_is_due(repository):
    (repository / lanes.LAST_PASSES / "arm").unlink()
    assert set(lanes.due_lanes(repository)) == QUICK | {"arm"}


@pytest.mark.parametrize("name", sorted(lanes.LANES.keys() - QUICK))
def test_each_path_of_a_slow_lane_exists(name):
    """After a move, a path that matches nothing would never make its lane due again."""
    for path in lanes.LANES[name].paths:
        assert list(lanes.ROOT.glob(str(path.relative_to(lanes.ROOT)))), path


def test_a_lane_is_found_by_its_name_its_folder_or_its_file():
    package = lanes.ROOT / "packages/omni-xpu"
    assert lanes.find_lane(str(package)) == lanes.find_lane("xpu")
    assert lanes.find_lane(str(package / "lane-ipex.toml")) == lanes.find_lane("ipex")
    assert lanes.find_lane("xpu").reports == lanes.ROOT / "ci/reports"


def test_an_outside_backend_keeps_its_paths_and_reports_in_its_own_folder(tmp_path, monkeypatch):
    (tmp_path / "lane.toml").write_text('name = "toy"\npackages = ["."]')
    monkeypatch.chdir(tmp_path)
    lane = lanes.find_lane(".")
    assert (lane.packages, lane.reports) == ([tmp_path], tmp_path / "reports")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "Cannot read the lane .*lane.toml"),
        ("name = ", "Cannot read the lane"),
        ('packages = ["."]', "has no `name`"),
        ('name = "toy"', "has nothing to run"),
        ('name = "toy"\npackages = "."', "'packages' must be a list"),
        ('name = "toy"\npackage = ["."]', "unknown key 'package'. The keys are name, packages"),
    ],
)
def test_a_wrong_lane_file_is_refused(tmp_path, text, complaint):
    if text is not None:
        (tmp_path / "lane.toml").write_text(text)
    with pytest.raises(SystemExit, match=complaint):
        lanes.find_lane(str(tmp_path))


def test_an_unknown_lane_is_refused_with_the_known_ones():
    with pytest.raises(SystemExit, match=r"no lane 'cdua'.* cuda, "):
        lanes.find_lane("cdua")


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
    command = [sys.executable, "-m", "pytest", "-p", "lane_plugin", "-n3", "--dist=each"]
    assert run(command, tmp_path, mask).returncode == 0
    assert [(tmp_path / f"gw{worker}").read_text() for worker in range(3)] == ["4", "7", "4"]
