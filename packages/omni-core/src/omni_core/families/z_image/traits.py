"""Z-Image: traits."""

PIPELINE_TRAITS: dict[str, object] = {}
