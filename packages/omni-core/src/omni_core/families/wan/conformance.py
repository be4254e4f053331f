"""Wan: conformance."""

CONFORMANCE_MODELS: dict[str, object] = {}
