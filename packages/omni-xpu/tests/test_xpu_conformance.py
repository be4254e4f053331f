from pathlib import Path

import pytest

from omni_core.testing import BackendConformance

NEED_A_RECENT_TORCH = ("xpu.int8_linear", "xpu.fp8_linear")


@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "xpu"
    stand_in = Path(__file__).with_name("stand_in.py")


@pytest.mark.xpu
class TestOnHardware(BackendConformance):
    backend = "xpu"
    optional_kernels = ("xpu.flash", "xpu.paged_attention", "xpu.ipex", *NEED_A_RECENT_TORCH)


@pytest.mark.ipex
class TestOnTheIpexCpuWheel(BackendConformance):
    backend = "xpu"
    stand_in = Path(__file__).with_name("ipex_cpu_wheel.py")
    optional_kernels = ("xpu.flash", "xpu.paged_attention", *NEED_A_RECENT_TORCH)
