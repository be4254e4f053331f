"""The conformance suite, for a backend's own tests. `omni conform` runs the same checks."""

from omni_core.testing.subclass import BackendConformance

__all__ = ["BackendConformance"]
