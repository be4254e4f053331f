"""Z-Image: parallel."""

ULYSSES_PLANS: dict[str, object] = {}


CFG_PLANS: dict[str, object] = {}
