"""The CUDA lane's tests of whole models, at tiny sizes, so that no slip waits for a GPU to show."""

import runpy
from contextlib import contextmanager
from pathlib import Path

import pytest

from omni_cuda import BACKEND
from support.device_models import KERNELS, DeviceModelChecks, MemoryPeak

pytestmark = pytest.mark.simulated


class TestOnTheSimulatedDevice(DeviceModelChecks):
    platform = "simulated"
    is_rehearsal = True

    @pytest.fixture(autouse=True)
    def _device(self, simulated):
        self.device = simulated

    def kernel(self, work):
        return "simulated.linear" if work.endswith("_linear") else f"simulated.{work}"

    @contextmanager
    def measuring_memory(self):
        peak, before = MemoryPeak(), self.device.used
        with self.device.counting() as counts:
            yield peak
        peak.bytes = counts.peak - before


def test_the_kernels_that_the_gpu_is_expected_to_run_exist():
    checks = runpy.run_path(Path(__file__).with_name("test_cuda_models.py"))["TestOnHardware"]()
    assert set(map(checks.kernel, KERNELS)) <= {k.name for k in BACKEND.factory().kernels()}
