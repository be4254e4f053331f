"""A lane's parts on a made-up device: each runs alone, and reports however it ends."""

import json
import runpy
import signal
import sys
import zipfile
from contextlib import nullcontext
from dataclasses import replace

import pytest

import devices
import environments
import lanes
import part_runner

LANE = """
name = "toy"
packages = ["."]
bench = "device"

[parts.good]
tests = ["tests"]
without = ["tests/test_bad.py"]

[parts.bad]
tests = ["tests/test_bad.py"]

[parts.figures]
bench = ["wrong", "crash", "fine"]

[parts.slow]
bench = ["hang", "fine"]
"""
GOOD_TESTS = """
import pytest

@pytest.mark.toy
def test_kernel(record_property, name="toy.good"):
    record_property("kernel", name)
    record_property("evidence", "ran on hardware")
    record_property("architecture", "toy_2")

def test_that_needs_no_device():
    assert False
"""
BAD_TESTS = """
import os, sys, types
import pytest
import test_good

pytestmark = pytest.mark.toy

def test_crashes():
    os._exit(139)

def test_spoils_the_device():
    def synchronize():
        raise RuntimeError("an illegal memory access")
    accelerator = types.SimpleNamespace(is_available=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(accelerator=accelerator)
    synchronize()

def test_on_a_new_worker(record_property):
    assert "torch" not in sys.modules
    test_good.test_kernel(record_property, "toy.beside_a_failure")
"""
# It stands for `python -m omni_core bench SUITE`, and is found before the real one.
BENCH = """
import json, os, signal, sys, time
suite = sys.argv[2]
print("A vendor's banner {1.0}")
if suite == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
try:
    if suite == "hang":
        print("it is hanging", file=sys.stderr)
        time.sleep(600)
finally:
    print(json.dumps({"architecture": "toy_2", "cases": {suite: 1}}, indent=2))
sys.exit(suite == "wrong")
"""


@pytest.fixture
def lane(tmp_path, monkeypatch, new_interpreters):
    """Runs ci/lane on the made-up backend, and returns why it failed, if it did."""
    files = {"lane.toml": LANE, "pytest.ini": "[pytest]\nmarkers = toy", "site/omni_core.py": BENCH}
    files |= {"tests/test_good.py": GOOD_TESTS, "tests/test_bad.py": BAD_TESTS}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(environments, "over_vendor_python", lambda *_: [sys.executable])
    monkeypatch.setattr(devices, "leased", lambda *_: nullcontext(1))
    monkeypatch.setattr(part_runner, "_POLL_SECONDS", 0.05)
    main = runpy.run_path(str(lanes.ROOT / "ci/lane"))["main"]

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lane", str(tmp_path), *map(str, arguments)])
        try:
            main()
        except SystemExit as failure:
            return failure.code

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def read(file):
    return json.loads(file.read_text())


def outcomes(entries):
    return {name.rpartition("::")[2]: entry["outcome"] for name, entry in entries.items()}


def test_parts_run_alone_report_their_failures_and_are_recorded_later(lane, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert lane("--part", "tests", "--out", first) == "These parts have not passed: bad."
    assert sorted(file.name for file in first.iterdir()) == ["toy-bad.json", "toy-good.json"]
    assert outcomes(read(first / "toy-good.json")["tests"]) == {"test_kernel": "passed"}
    bad = read(first / "toy-bad.json")
    assert outcomes(bad["tests"]) == {
        "test_crashes": "failed",
        "test_spoils_the_device": "failed",
        "test_on_a_new_worker": "passed",
    }
    assert "an illegal memory access" in str(bad["tests"])

    assert lane("--part", "figures", "--out", second) == "These parts have not passed: figures."
    suites = read(second / "toy-figures.json")["benchmarks"]
    assert outcomes(suites) == {"wrong": "failed", "crash": "crashed", "fine": "passed"}
    assert suites["wrong"]["results"]["cases"] == {"wrong": 1}

    reports = tmp_path / "reports"
    reports.mkdir()
    row = {"kernel": "toy.good", "evidence": "ran on hardware", "architecture": "toy_2"}
    elsewhere = row | {"architecture": "toy_1"}
    (reports / "toy.json").write_text(json.dumps([elsewhere, row | {"kernel": "toy.gone"}]))
    assert lane("--record-from", first, second).endswith("not passed: bad, figures, slow.")
    assert read(reports / "toy.json") == [elsewhere, row]
    assert list(read(reports / "figures/toy.json")["toy_2"]) == ["fine"]


@pytest.mark.parametrize("ending", ["timed out", "interrupted"])
def test_a_part_that_is_stopped_keeps_what_it_had(lane, tmp_path, monkeypatch, ending):
    file = tmp_path / "out/toy-slow.json"

    def wait(process, deadline, save):
        """Stops the part once its report, as a kill would leave it, shows that it hangs."""
        save()
        while "it is hanging" not in read(file)["log"]:
            save()
        assert read(file)["outcome"] == "unfinished"
        if ending == "interrupted":
            signal.raise_signal(signal.SIGTERM)
        return stock_wait(process, 0, save)

    stock_wait = part_runner._wait
    monkeypatch.setattr(part_runner, "_wait", wait)
    assert lane("--part", "slow", "--out", file.parent)
    report = read(file)
    assert (report["outcome"], outcomes(report["benchmarks"])) == (ending, {"hang": ending})
    assert report["benchmarks"]["hang"]["results"]["cases"] == {"hang": 1}


def test_without_its_device_no_earlier_report_survives(lane, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "leased", lambda *_: sys.exit("no device"))
    (tmp_path / "toy-good.json").write_text('{"outcome": "passed"}')
    assert lane("--out", tmp_path) == "no device"
    assert read(tmp_path / "toy-good.json")["outcome"] == "not started"


def test_what_cannot_be_run_or_recorded_is_refused(lane, tmp_path):
    assert "no part 'god'. Give one of good, tests, bad," in lane("--part", "god")
    assert "There is no toy-PART.json" in lane("--record-from", tmp_path)
    (tmp_path / "toy-good.json").write_text("{")
    assert "is not the report of a part" in lane("--record-from", tmp_path)
    (tmp_path / "lane.toml").write_text(f"{LANE}tests = ['tests']")
    assert "either `tests` or `bench`" in lane()


def test_the_cuda_lane_fits_its_host_even_if_every_part_hangs():
    cuda = lanes.LANES["cuda"]
    assert len(cuda.parts) <= 8
    assert all(path.exists() for part in cuda.parts for path in (*part.tests, *part.without))
    now = 0
    for later in reversed(range(len(cuda.parts))):
        deadline = part_runner.deadline_of(cuda, later, 0, now) + 2 * part_runner._SECONDS_TO_STOP
        assert 90 < deadline - now < 8 * 60
        now = deadline
    assert now < 25 * 60


def test_a_lane_with_no_parts_of_its_own_has_two_and_no_limit():
    unlimited = lanes.LANES["npu"]
    assert [part.name for part in unlimited.parts] == ["tests", "bench"]
    assert part_runner.deadline_of(unlimited, 1, 0, 0) == float("inf")


def test_a_bundle_that_leaves_no_room_for_the_checkout_is_refused(tmp_path):
    environments.check_size(tmp_path)
    with (tmp_path / "large.whl").open("wb") as wheel:
        wheel.truncate(63 * 2**20)
    with pytest.raises(SystemExit, match="over 64"):
        environments.check_size(tmp_path)


def test_a_packed_wheel_comes_back_whole(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("a/__init__.py", "value = 1")
    environments._pack(tmp_path / "a.whl", tmp_path / "a.whl.xz")
    (unpacked,) = environments._unpack(tmp_path, tmp_path / "wheels")
    assert unpacked.name == "a.whl"
    assert zipfile.Path(unpacked, "a/__init__.py").read_text() == "value = 1"


def test_a_bundle_is_downloaded_again_only_when_its_wheels_change(tmp_path, monkeypatch):
    downloads = []
    monkeypatch.setattr(environments, "ROOT", tmp_path)
    monkeypatch.setattr(environments, "_call", lambda *command: downloads.append(command))
    cuda = lanes.LANES["cuda"]
    for lane in (cuda, cuda, replace(cuda, provided=[])):
        environments.bundle(lane, "3.12")
    assert ["pillow" in command for command in downloads] == [False, True]
