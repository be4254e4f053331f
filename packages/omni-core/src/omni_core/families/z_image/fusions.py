"""Z-Image: fusions."""

FUSIONS: dict[str, object] = {}
