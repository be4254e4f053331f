from pathlib import Path

import pytest

from omni_core.testing import BackendConformance


@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "rocm"
    stand_in = Path(__file__).with_name("stand_in.py")


@pytest.mark.rocm
class TestOnHardware(BackendConformance):
    backend = "rocm"
    optional_kernels = ("rocm.aiter", "rocm.flash_attn")
