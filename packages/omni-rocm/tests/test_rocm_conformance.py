from pathlib import Path

import pytest

from omni_core.testing import BackendConformance


@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "rocm"
    stand_in = Path(__file__).with_name("stand_in.py")
    optional_kernels = ("triton.fp8_linear",)  # The stand-in is a gfx942.


@pytest.mark.rocm
class TestOnHardware(BackendConformance):
    backend = "rocm"
    optional_kernels = ("rocm.aiter", "rocm.flash_attn", "triton.fp8_linear")
