"""Shares a layer's attention heads, or any other run of things, among ranks.

The shares need not be equal. The ranks take turns at the larger ones, from one layer to the next,
so that over a whole model each holds about as much as the others.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple


class HeadShare(NamedTuple):
    """A HeadShare is the heads that one rank holds in one layer."""

    heads: range
    key_heads: range


def runs(count: int, parts: int, turn: int = 0) -> list[range]:
    """Cuts `range(count)` into runs whose lengths differ by at most one.

    `turn` chooses which are the longer ones.
    """
    length, spare = divmod(count, parts)
    lengths = [length + ((part - turn * spare) % parts < spare) for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def head_shares(heads: int, key_heads: int, ranks: int, layer: int) -> list[HeadShare]:
    """Returns each rank's heads in a layer. There must be no more ranks than heads.

    A rank holds whole KV heads, with the query heads that read them. If there are more ranks than
    KV heads, several hold the same one, and share out its query heads.
    """
    readers = heads // key_heads
    if ranks <= key_heads:
        return [
            HeadShare(range(keys.start * readers, keys.stop * readers), keys)
            for keys in runs(key_heads, ranks, layer)
        ]
    shares = []
    for key, holders in enumerate(runs(ranks, key_heads, layer)):
        first = key * readers
        for run in runs(readers, len(holders), layer):
            shares.append(
                HeadShare(range(first + run.start, first + run.stop), range(key, key + 1))
            )
    return shares


def most_key_heads(heads: int, key_heads: int, ranks: int, layers: int) -> int:
    """Returns how many KV heads the fullest rank holds, over all layers."""
    by_layer = (head_shares(heads, key_heads, ranks, layer) for layer in range(layers))
    by_rank = zip(*by_layer, strict=True)
    return max((sum(len(share.key_heads) for share in shares) for shares in by_rank), default=0)
