"""Wan: fusions."""

FUSIONS: dict[str, object] = {}
