"""MiniMax-H3: fusions."""

FUSIONS: dict[str, object] = {}
