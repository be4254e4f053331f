"""Ulysses' exchange: a share of the tokens with every head, for every token with a share of the
heads, and back. Tokens regain their true order, so masks, padding and spans apply unchanged."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core.kernels.limits import autocast_dtype
from omni_core.mesh.rank_group import RankGroup


class TokenStream(NamedTuple):
    """A run of tokens. Unless it is split, every rank has all of it."""

    length: int
    is_split: bool


Layout = Sequence[TokenStream]
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes a query, a key and a value of [batch, sequence, heads, dim], and a mask."""


def shares(length: int, ranks: int) -> list[slice]:
    """As `torch.tensor_split` makes them."""
    each, extra = divmod(length, ranks)
    return _runs([each + (rank < extra) for rank in range(ranks)])


def held(layout: Layout, ranks: int, rank: int) -> list[slice]:
    """The part of each stream that one rank has."""
    return [shares(n, ranks)[rank] if is_split else slice(0, n) for n, is_split in layout]


def count(*parts: slice) -> int:
    return sum(part.stop - part.start for part in parts)


def joined(team: RankGroup, share: Tensor, dim: int, length: int) -> Tensor:
    """Every rank's share of a stream."""
    sizes = [count(part) for part in shares(length, team.size)]
    padded = share.new_empty(*share.shape[:dim], sizes[0], *share.shape[dim + 1 :])
    padded.narrow(dim, 0, sizes[team.rank]).copy_(share)
    found = share.new_empty(team.size, *padded.shape)
    team.all_gather(found.flatten(0, 1), padded)
    return torch.cat([own.narrow(dim, 0, n) for own, n in zip(found, sizes, strict=True)], dim)


class Exchange:
    """One attention call. The queries have the keys' split streams, or none."""

    def __init__(self, team: RankGroup, queries: Layout, keys: Layout) -> None:
        self._team, self._queries, self._keys = team, queries, keys

    def run(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """The mask is for the whole call. The result is for this rank's queries."""
        if not any(stream.is_split for stream in self._keys):
            return attend(query, key, value, mask)
        query, key, value = (x.to(autocast_dtype(x)) for x in (query, key, value))
        heads, group = shares(query.shape[2], self._team.size), query.shape[2] // key.shape[2]
        # Ranks that divide a group each take its key head.
        key_heads = [slice(own.start // group, -(-own.stop // group)) for own in heads]
        query, key, value = self._by_heads(
            (query, self._queries, heads),
            (key, self._keys, key_heads),
            (value, self._keys, key_heads),
        )
        own = heads[self._team.rank]
        if not count(own):
            return self._by_tokens(query.new_empty(*query.shape[:3], value.shape[3]), heads)
        if key.shape[2] > 1 and (own.start % group or own.stop % group):
            owners = torch.arange(own.start, own.stop, device=key.device) // group
            key, value = (x.index_select(2, owners - own.start // group) for x in (key, value))
        if mask is not None and mask.shape[1] > 1:
            mask = mask[:, own]
        return self._by_tokens(attend(query, key, value, mask), heads)

    def _by_heads(self, *inputs: tuple[Tensor, Layout, list[slice]]) -> list[Tensor]:
        """One message for each rank. A row of it is a token's query, key and value, side by side,
        so a lone stream arrives in order, and kernels read it where it lands."""
        team, like = self._team, inputs[0][0]
        batch, ranks = len(like), range(team.size)
        split = [stream for stream in self._keys if stream.is_split]
        rows = [count(*held(split, team.size, rank)) for rank in ranks]
        columns = [
            [count(heads[rank]) * x.shape[3] * _is_split(layout) for x, layout, heads in inputs]
            for rank in ranks
        ]
        widths = [sum(own) for own in columns]
        sent = [rows[team.rank] * batch * width for width in widths]
        outgoing = like.new_empty(sum(sent))
        for rank, message in enumerate(outgoing.split(sent)):
            slots = message.view(rows[team.rank], batch, widths[rank]).split(columns[rank], 2)
            for (x, layout, heads), slot in zip(inputs, slots, strict=True):
                parts = [part for stream, part in self._streams(x, layout) if stream.is_split]
                for part, run in zip(parts, _runs([own.shape[1] for own in parts]), strict=True):
                    slot[run].copy_(part[:, :, heads[rank]].flatten(2).transpose(0, 1))
        incoming = like.new_empty(sum(rows), batch, widths[team.rank])
        received = [own * batch * widths[team.rank] for own in rows]
        team.all_to_all(incoming.view(-1), outgoing, received, sent)
        slots = incoming.transpose(0, 1).split(columns[team.rank], 2)
        return [
            self._in_order(x[:, :, heads[team.rank]], layout, slot)
            for (x, layout, heads), slot in zip(inputs, slots, strict=True)
        ]

    def _in_order(self, own: Tensor, layout: Layout, arrived: Tensor) -> Tensor:
        """What arrived is ordered by rank, and then by stream."""
        if not _is_split(layout):
            return own
        arrived = arrived.unflatten(2, own.shape[2:])
        if len(layout) == 1:
            return arrived
        size, split = self._team.size, [stream for stream in layout if stream.is_split]
        pieces = arrived.split([count(p) for r in range(size) for p in held(split, size, r)], 1)
        by_stream = (pieces[n :: len(split)] for n in range(len(split)))
        ordered: list[Tensor] = []
        for stream, part in self._streams(own, layout):
            ordered += next(by_stream) if stream.is_split else [part]
        return torch.cat(ordered, 1)

    def _by_tokens(self, output: Tensor, heads: list[slice]) -> Tensor:
        team, (batch, _, own_heads, dim) = self._team, output.shape
        wanted = [held(self._queries, team.size, rank) for rank in range(team.size)]
        outgoing = output.transpose(0, 1)
        if len(self._queries) > 1 or not _is_split(self._queries):
            streams = outgoing.split([stream.length for stream in self._queries])
            outgoing = torch.cat(
                [x[p] for own in wanted for x, p in zip(streams, own, strict=True)]
            )
        rows = count(*wanted[team.rank])
        sent = [count(*own) * batch * own_heads * dim for own in wanted]
        received = [rows * batch * count(own) * dim for own in heads]
        incoming = output.new_empty(sum(received))
        team.all_to_all(incoming, outgoing.contiguous().view(-1), received, sent)
        parts = zip(incoming.split(received), heads, strict=True)
        return torch.cat([x.view(rows, batch, count(h), dim).transpose(0, 1) for x, h in parts], 2)

    def _streams(self, x: Tensor, layout: Layout) -> Iterator[tuple[TokenStream, Tensor]]:
        sizes = [count(part) for part in held(layout, self._team.size, self._team.rank)]
        return zip(layout, x.split(sizes, 1), strict=True)


def _is_split(layout: Layout) -> bool:
    return any(stream.is_split for stream in layout)


def _runs(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
