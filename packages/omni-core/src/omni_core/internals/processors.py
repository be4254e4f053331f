"""Asks a processor of transformers how many tokens it would make of some pictures."""

from collections.abc import Mapping, Sequence
from typing import Any


def count_picture_tokens(
    processor: Any, sizes: Sequence[tuple[int, int]], options: Mapping[str, Any]
) -> int | None:
    """Returns the tokens for pictures of these widths and heights, or None if it cannot tell."""
    try:
        counts = processor._get_num_multimodal_tokens(
            image_sizes=[[height, width] for width, height in sizes], **options
        )
        return int(sum(counts.num_image_tokens))
    except Exception:  # Many lack the method. Processing a bad picture will say what is wrong.
        return None
