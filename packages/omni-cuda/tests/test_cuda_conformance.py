from pathlib import Path

import pytest

from omni_core.testing import BackendConformance


@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "cuda"
    stand_in = Path(__file__).with_name("stand_in.py")


@pytest.mark.cuda
class TestOnHardware(BackendConformance):
    backend = "cuda"
    optional_kernels = ("cuda.fa3",)
