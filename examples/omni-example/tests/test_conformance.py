import pytest

from omni_core.testing import BackendConformance


@pytest.mark.lane
class TestExample(BackendConformance):
    backend = "example"
