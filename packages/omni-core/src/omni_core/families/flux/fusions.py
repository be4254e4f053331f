"""Flux: fusions."""

FUSIONS: dict[str, object] = {}
