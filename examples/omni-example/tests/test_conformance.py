from pathlib import Path

import pytest

from omni_core.testing import BackendConformance


# `lane` marks the tests that need no device. If your backend has one, add a second class without
# `stand_in`, marked with the backend's name. List that mark in pyproject.toml.
@pytest.mark.lane
class TestOnAStandIn(BackendConformance):
    backend = "example"
    stand_in = Path(__file__).with_name("stand_in.py")
