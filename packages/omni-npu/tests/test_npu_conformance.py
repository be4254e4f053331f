from pathlib import Path

import pytest

from omni_core.testing import BackendConformance


@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "npu"
    stand_in = Path(__file__).with_name("stand_in.py")


@pytest.mark.npu
class TestOnHardware(BackendConformance):
    backend = "npu"
