from omni_core.testing import BackendConformance


class TestExample(BackendConformance):
    backend = "example"
