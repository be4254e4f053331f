"""Reads the private attributes of the layers of diffusers that fusions stand in for."""

from typing import Any


def causal_padding(layer: Any) -> tuple[int, int, int, int, int, int]:
    """Returns a causal Conv3d's padding: left, right, top, bottom, then before and after."""
    return layer._padding  # type: ignore[no-any-return]


def gates_with_silu(feed_forward: object) -> bool:
    """Returns whether a `FeedForward` is the kind that computes w2(silu(w1(x)) * w3(x))."""
    return hasattr(feed_forward, "_forward_silu_gating")
