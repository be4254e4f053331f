"""Qwen-Image: fusions."""

FUSIONS: dict[str, object] = {}
