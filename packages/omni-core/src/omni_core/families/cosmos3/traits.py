"""Cosmos3: traits."""

PIPELINE_TRAITS: dict[str, object] = {}
