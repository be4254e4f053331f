"""Implements the two all-to-all exchanges that Ulysses makes around each attention call.

Outside attention, a rank has all heads of some tokens. The first exchange gives it some heads of
all tokens, and the second undoes that. Tokens are in their true order in between, so masks, padding
and spans apply unchanged. Tensors here are [batch, tokens, heads, dim].
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core.kernels.limits import autocast_dtype
from omni_core.mesh.rank_group import RankGroup


class TokenStream(NamedTuple):
    """A TokenStream is a run of tokens. Unless it is split, every rank has all of it."""

    length: int
    is_split: bool


Streams = Sequence[TokenStream]
"""The streams that make up a sequence, in order."""
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Attends on this rank, given a query, a key, a value and a mask."""


def shares(length: int, ranks: int) -> list[slice]:
    """Returns each rank's share of so many items, as `torch.tensor_split` would cut them."""
    each, extra = divmod(length, ranks)
    sizes = [each + 1] * extra + [each] * (ranks - extra)
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def tokens_on_rank(streams: Streams, ranks: int, rank: int) -> list[slice]:
    """Returns, for each stream, the tokens of it that one rank has."""
    return [
        shares(stream.length, ranks)[rank] if stream.is_split else slice(0, stream.length)
        for stream in streams
    ]


def length_of(*slices: slice) -> int:
    """Returns the number of items in these slices together."""
    return sum(span.stop - span.start for span in slices)


def gather_stream(group: RankGroup, share: Tensor, dim: int, length: int) -> Tensor:
    """Returns a whole stream of `length` tokens along `dim`, given this rank's share of it."""
    sizes = [length_of(span) for span in shares(length, group.size)]
    # An all-gather takes equal parts, so each share is padded to the first, which is the longest.
    padded = share.new_empty(*share.shape[:dim], sizes[0], *share.shape[dim + 1 :])
    padded.narrow(dim, 0, sizes[group.rank]).copy_(share)
    gathered = share.new_empty(group.size, *padded.shape)
    group.all_gather(gathered.flatten(0, 1), padded)
    unpadded = [x.narrow(dim, 0, size) for x, size in zip(gathered, sizes, strict=True)]
    return torch.cat(unpadded, dim)


class _Operand(NamedTuple):
    """The query, the key or the value of a call, as this rank has it before the exchange."""

    tensor: Tensor
    streams: Streams
    heads_by_rank: list[slice]

    def width_for(self, rank: int) -> int:
        """Returns how many of each token's numbers are sent to a rank."""
        if not _any_split(self.streams):
            return 0
        return length_of(self.heads_by_rank[rank]) * self.tensor.shape[3]


class AttentionExchange:
    """Runs one attention call across ranks.

    If any stream of the queries is split, the queries and the keys must have the same split ones.
    """

    def __init__(self, group: RankGroup, query_streams: Streams, key_streams: Streams) -> None:
        self._group = group
        self._query_streams = query_streams
        self._key_streams = key_streams

    def run(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Returns the output for this rank's queries. The mask is that of the whole call."""
        if not _any_split(self._key_streams):
            return attend(query, key, value, mask)
        query, key, value = (x.to(autocast_dtype(x)) for x in (query, key, value))
        heads_by_rank = shares(query.shape[2], self._group.size)
        heads_per_key = query.shape[2] // key.shape[2]
        # With grouped queries, a key head goes to every rank that has one of its query heads.
        key_heads_by_rank = [
            slice(heads.start // heads_per_key, math.ceil(heads.stop / heads_per_key))
            for heads in heads_by_rank
        ]
        query, key, value = self._scatter_heads(
            _Operand(query, self._query_streams, heads_by_rank),
            _Operand(key, self._key_streams, key_heads_by_rank),
            _Operand(value, self._key_streams, key_heads_by_rank),
        )

        heads = heads_by_rank[self._group.rank]
        if length_of(heads) == 0:  # There are more ranks than heads.
            nothing = query.new_empty(*query.shape[:3], value.shape[3])
            return self._scatter_tokens(nothing, heads_by_rank)
        has_partial_group = heads.start % heads_per_key != 0 or heads.stop % heads_per_key != 0
        if key.shape[2] > 1 and has_partial_group:
            # Kernels expect equal groups, so each query head gets a key head to itself.
            key_heads = torch.arange(heads.start, heads.stop, device=key.device) // heads_per_key
            key_heads -= heads.start // heads_per_key
            key, value = key.index_select(2, key_heads), value.index_select(2, key_heads)
        if mask is not None and mask.shape[1] > 1:
            mask = mask[:, heads]
        return self._scatter_tokens(attend(query, key, value, mask), heads_by_rank)

    def _scatter_heads(self, *operands: _Operand) -> list[Tensor]:
        """Returns each operand with all tokens, and with only this rank's heads.

        Each rank gets one message. A row of it is a token's query, key and value, side by side, so
        a lone stream arrives in order, and kernels read it where it lands.
        """
        group = self._group
        ranks = range(group.size)
        template = operands[0].tensor
        batch = len(template)
        split_streams = [stream for stream in self._key_streams if stream.is_split]
        rows = [length_of(*tokens_on_rank(split_streams, group.size, rank)) for rank in ranks]
        widths = [[operand.width_for(rank) for operand in operands] for rank in ranks]
        local_rows, local_widths = rows[group.rank], widths[group.rank]

        sent_sizes = [local_rows * batch * sum(widths[rank]) for rank in ranks]
        outgoing = template.new_empty(sum(sent_sizes))
        for rank, message in enumerate(outgoing.split(sent_sizes)):
            columns = message.view(local_rows, batch, sum(widths[rank])).split(widths[rank], 2)
            for operand, column in zip(operands, columns, strict=True):
                self._pack(operand, rank, column)

        received_sizes = [rows[rank] * batch * sum(local_widths) for rank in ranks]
        incoming = template.new_empty(sum(rows), batch, sum(local_widths))
        group.all_to_all(incoming.view(-1), outgoing, received_sizes, sent_sizes)
        columns = incoming.transpose(0, 1).split(local_widths, 2)
        return [
            self._unpack(operand, column) for operand, column in zip(operands, columns, strict=True)
        ]

    def _pack(self, operand: _Operand, rank: int, column: Tensor) -> None:
        """Copies a rank's heads of the split streams into `column`, of [tokens, batch, width]."""
        row = 0
        for stream, tokens in self._by_stream(operand.tensor, operand.streams):
            if stream.is_split:
                for_rank = tokens[:, :, operand.heads_by_rank[rank]].flatten(2).transpose(0, 1)
                column[row : row + len(for_rank)].copy_(for_rank)
                row += len(for_rank)

    def _unpack(self, operand: _Operand, arrived: Tensor) -> Tensor:
        """Returns all tokens in their true order. They arrived by rank, and then by stream."""
        local = operand.tensor[:, :, operand.heads_by_rank[self._group.rank]]
        if not _any_split(operand.streams):
            return local
        arrived = arrived.unflatten(2, local.shape[2:])
        if len(operand.streams) == 1:
            return arrived

        split_streams = [stream for stream in operand.streams if stream.is_split]
        sizes: list[int] = []
        for rank in range(self._group.size):
            sizes += map(length_of, tokens_on_rank(split_streams, self._group.size, rank))
        arrived_shares = arrived.split(sizes, 1)
        ordered: list[Tensor] = []
        split_index = 0
        for stream, local_tokens in self._by_stream(local, operand.streams):
            if stream.is_split:
                ordered += arrived_shares[split_index :: len(split_streams)]
                split_index += 1
            else:
                ordered.append(local_tokens)
        return torch.cat(ordered, 1)

    def _scatter_tokens(self, output: Tensor, heads_by_rank: list[slice]) -> Tensor:
        """Returns the output with all heads, and with only this rank's tokens."""
        group, streams = self._group, self._query_streams
        batch, _, local_heads, dim = output.shape
        tokens_by_rank = [tokens_on_rank(streams, group.size, rank) for rank in range(group.size)]
        outgoing = output.transpose(0, 1)
        if len(streams) > 1 or not _any_split(streams):  # Otherwise it is in the ranks' order.
            by_stream = outgoing.split([stream.length for stream in streams])
            pieces: list[Tensor] = []
            for spans in tokens_by_rank:
                pieces += [x[span] for x, span in zip(by_stream, spans, strict=True)]
            outgoing = torch.cat(pieces)

        rows = length_of(*tokens_by_rank[group.rank])
        sent_sizes = [length_of(*spans) * batch * local_heads * dim for spans in tokens_by_rank]
        received_sizes = [rows * batch * length_of(heads) * dim for heads in heads_by_rank]
        incoming = output.new_empty(sum(received_sizes))
        group.all_to_all(incoming, outgoing.contiguous().view(-1), received_sizes, sent_sizes)
        by_rank = [
            message.view(rows, batch, length_of(heads), dim).transpose(0, 1)
            for message, heads in zip(incoming.split(received_sizes), heads_by_rank, strict=True)
        ]
        return torch.cat(by_rank, 2)

    def _by_stream(self, x: Tensor, streams: Streams) -> list[tuple[TokenStream, Tensor]]:
        """Pairs each stream with its tokens in `x`, which holds those that this rank has."""
        spans = tokens_on_rank(streams, self._group.size, self._group.rank)
        return list(zip(streams, x.split([length_of(span) for span in spans], 1), strict=True))


def _any_split(streams: Streams) -> bool:
    return any(stream.is_split for stream in streams)
