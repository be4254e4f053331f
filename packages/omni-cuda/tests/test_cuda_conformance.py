from pathlib import Path

import pytest

from omni_core.kernels.platforms import open_platform
from omni_core.testing import BackendConformance


@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "cuda"
    stand_in = Path(__file__).with_name("stand_in.py")


@pytest.mark.cuda
class TestOnHardware(BackendConformance):
    backend = "cuda"
    optional_kernels = ("cuda.fa3", "triton.fp8_linear")


@pytest.mark.cuda
def test_fa3_loads_on_hopper():
    selector = open_platform("cuda")
    reason = selector.unavailable(selector.named("attention", "cuda.fa3"))
    assert reason is None if selector.architecture == "sm_90" else "architecture" in reason
