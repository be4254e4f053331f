"""The conformance suite, for a plugin's own tests. `omni conform` runs the same checks."""

from omni_core.testing.models import ConformanceModel, ConformanceVae, SampleRequest
from omni_core.testing.pytest_classes import BackendConformance, FamilyConformance

__all__ = [
    "BackendConformance",
    "ConformanceModel",
    "ConformanceVae",
    "FamilyConformance",
    "SampleRequest",
]
