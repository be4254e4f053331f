"""MiniMax-H3: parallel."""

ULYSSES_PLANS: dict[str, object] = {}
