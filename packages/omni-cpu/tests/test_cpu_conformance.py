from omni_core.testing import BackendConformance


class TestConformance(BackendConformance):
    backend = "cpu"
