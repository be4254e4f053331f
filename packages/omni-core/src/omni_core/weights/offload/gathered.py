"""All-gather offload: each rank keeps a share of a block on the host, and they pool the shares."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import InputError, Platform
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.memory.heap import short_lived_like
from omni_core.weights.memory.pages import read_ahead
from omni_core.weights.offload.group import WeightGroup, has_device_memory
from omni_core.weights.offload.host import host_buffers, round_up
from omni_core.weights.offload.weight import Weight, ordinary_tensors

_ALIGNMENT = 512  # What a device's allocator would give each weight.


def check(settings: Settings, parallel: Parallel) -> None:
    """Refuses all-gather offload where the ranks that share a block might not all run it."""
    if "dit" not in settings.offload.allgather or parallel.weight_shares == 1:
        return
    if parallel.cfg > 1 or settings.cache is not None:
        other = "`cfg_parallel_size`" if parallel.cfg > 1 else "a step cache"
        raise InputError(
            f"All-gather offload of the denoiser cannot be combined with {other}, under which "
            "ranks may run different blocks. Use rank-local transfer (--offload layer)."
        )


class WeightSpan(NamedTuple):
    """A WeightSpan is the part of one weight that lies in this rank's share."""

    weight: Weight
    offset: int
    """Where the weight starts in the whole block, in bytes."""
    byte_range: range
    """Which of the weight's bytes are in the share."""


class GatheredGroup(WeightGroup):
    """A GatheredGroup lays its weights end to end, and divides those bytes equally among ranks."""

    def __init__(self, weights: Sequence[Weight], platform: Platform, ranks: RankGroup) -> None:
        super().__init__(weights, platform)
        self._ranks = ranks
        sizes = (round_up(weight.parameter.nbytes, _ALIGNMENT) for weight in weights)
        *self._offsets, total = accumulate(sizes, initial=0)
        self._share_bytes = round_up(total, ranks.size * _ALIGNMENT) // ranks.size
        self.pieces: list[tuple[int, Tensor]] = []
        """This rank's share, as pairs of an offset in the whole block and the bytes there."""
        self.pinned = False
        self._all_gather: Any = None

    @property
    def is_pinned(self) -> bool:
        return self.pinned or not self.pieces

    @property
    def transfer_sizes(self) -> list[int]:
        return [len(piece) for _, piece in self.pieces]

    def read_ahead(self) -> None:
        if not self.pinned:
            for _, piece in self.pieces:
                read_ahead(piece)

    def spans(self) -> list[WeightSpan]:
        """Returns the parts of weights that make up this rank's share."""
        share_start = self._ranks.rank * self._share_bytes
        share_end = share_start + self._share_bytes
        spans = []
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            start = max(share_start - offset, 0)
            end = min(share_end - offset, weight.parameter.nbytes)
            if start < end:
                spans.append(WeightSpan(weight, offset, range(start, end)))
        return spans

    def prefetch(self, stream: AbstractContextManager[Any] | None) -> None:
        """Starts the all-gather, even from unpinned memory, since every rank must join in."""
        if self._prefetched or self.loaded or not self._share_bytes:
            return
        with ordinary_tensors():
            block = self._empty_block()
            sources = [piece for _, piece in self.pieces]
            is_pinned = self.pinned
            if stream is not None and self.ring is not None:
                sources = self.ring.stage(sources, [torch.uint8] * len(sources))
                is_pinned = True

            def fetch() -> None:
                for (offset, _), source in zip(self.pieces, sources, strict=True):
                    block[offset : offset + len(source)].copy_(source, non_blocking=is_pinned)
                share = block.view(self._ranks.size, -1)[self._ranks.rank]
                self._all_gather = self._ranks.all_gather(block, share, async_op=True)

            copies = []
            for weight, offset in zip(self.weights, self._offsets, strict=True):
                raw = block[offset : offset + weight.parameter.nbytes]
                copies.append(raw.view(weight.parameter.dtype).view(weight.base.shape))
            if stream is not None and is_pinned:
                self._prefetched = copies, self._queue_on(stream, fetch)
            else:
                fetch()
                self._prefetched = copies, self._all_gather

    def load(self) -> None:
        self.prefetch(None)
        super().load()

    def _empty_block(self) -> Tensor:
        layout = torch.empty(self._ranks.size * self._share_bytes, dtype=torch.uint8, device="meta")
        if has_device_memory(self.platform):
            return torch.empty_like(layout, device=self.device)
        return short_lived_like(layout, torch.uint8)

    def _take_prefetched(self) -> list[Tensor]:
        all_gather = self._all_gather
        self._all_gather = None
        if all_gather is not None:
            all_gather.wait()
        return super()._take_prefetched()


def keep_shares(groups: Sequence[GatheredGroup], platform: Platform, pin: bool) -> None:
    """Copies this rank's share of each group to the host, and drops the file's mapped pages."""
    spans = [(group, span) for group in groups for span in group.spans()]
    buffers = host_buffers([len(span.byte_range) for _, span in spans], platform, pin)
    for (group, span), (buffer, pinned) in zip(spans, buffers, strict=True):
        dtype = span.weight.parameter.dtype
        start = span.byte_range.start // dtype.itemsize
        end = span.byte_range.stop // dtype.itemsize
        buffer.view(dtype).copy_(span.weight.base.reshape(-1)[start:end])
        span.weight.release()
        group.pieces.append((span.offset + span.byte_range.start, buffer))
        group.pinned = pinned  # Unpinned buffers come last, so this ends true only if all are.
