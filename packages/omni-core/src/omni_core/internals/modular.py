"""Holds the private name of diffusers that a modular pipeline's progress needs."""

from collections.abc import Iterator
from typing import Any


def loop_blocks(modular: Any) -> Iterator[Any]:
    """Yields the blocks of a modular pipeline that open a progress bar. `blocks` gives copies."""
    waiting = [modular._blocks]
    while waiting:
        block = waiting.pop()
        waiting += block.sub_blocks.values()
        if hasattr(block, "progress_bar"):
            yield block
