"""Fixtures for every package's tests."""

import gc
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import forget_platforms, stand_ins, warm

pytest.register_assert_rewrite("support.device_models")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.pop("OMNI_CPU_ISA", None)
# Inductor reuses code that it wrote for another vector width, which then overruns its buffers.
_cache = f"torchinductor-{os.getuid()}-{torch.backends.cpu.get_cpu_capability()}"
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(tempfile.gettempdir(), _cache))
if "OMNI_LANE_DEVICES" not in os.environ and find_spec("triton"):
    stand_ins.interpret_triton()


@pytest.fixture(scope="session", autouse=True)
def launcher():
    """Forks the tests' Python processes from a warm interpreter, except on a lane's device."""
    launcher = warm.install()
    launcher.is_enabled = sys.platform == "linux" and "OMNI_LANE_DEVICES" not in os.environ
    yield launcher
    launcher.close()


@pytest.fixture
def new_interpreters(launcher, monkeypatch):
    """For a test of how a process starts: each one is a new interpreter, as a user's is."""
    monkeypatch.setattr(launcher, "is_enabled", False)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """`Omni.close` collects garbage, which takes a second if it walks the imported modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_inference(monkeypatch):
    monkeypatch.setenv("OMNI_PLATFORM", "cpu")  # The same tests, whatever else the machine has.
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def no_stray_simulated_device(request):
    """The simulated device changes torch for good, so only the lanes' tests may start it."""
    was_started = hasattr(torch, "sim")
    yield
    may_start = any(map(request.node.get_closest_marker, ("simulated", "lane")))
    if hasattr(torch, "sim") and not (was_started or may_start):
        pytest.fail("This test started the simulated device. Mark it `simulated`.")


@pytest.fixture
def simulated(request, seeded_inference):
    """The simulated device, as the platform. See `omni_core.testing.simulated.SimulatedDevice`."""
    from omni_core.testing.simulated import SimulatedDevice

    if request.node.get_closest_marker("simulated") is None:
        pytest.fail("The simulated device takes over its process. Mark this test `simulated`.")
    if not request.path.name.endswith("_simulated.py"):
        pytest.fail("`ci/lane simulated` would miss this test. Name its file test_*_simulated.py.")
    device = SimulatedDevice()
    gc.collect()  # Otherwise an earlier test's tensors may be freed while this one measures.
    with device.as_platform():
        yield device


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a one-module distribution, for this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.delenv("OMNI_PLATFORM")
    modules = []

    def install(name, source, package=None):
        module = (package or f"omni-{name}-plugin").replace("-", "_")
        info = site / f"{module}-3.1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module.replace('_', '-')}\nVersion: 3.1\n")
        (info / "entry_points.txt").write_text(f"[omni.backends]\n{name} = {module}:BACKEND\n")
        (site / f"{module}.py").write_text(source)
        modules.append(module)
        forget_platforms()

    yield install
    for module in modules:
        sys.modules.pop(module, None)
    forget_platforms()
