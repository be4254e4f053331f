import pytest

from omni_core.testing import BackendConformance


# `lane` marks the tests that need no device. If your backend has one, set `stand_in` here, and add
# a second class without it, marked with the backend's name. List that mark in pyproject.toml.
@pytest.mark.lane
class TestExample(BackendConformance):
    backend = "example"
