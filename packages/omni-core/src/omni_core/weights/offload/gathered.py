"""A block of which each rank keeps a share on the host. One all-gather puts it together."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from omni_core.api import InputError, Platform
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.memory.heap import short_lived_like
from omni_core.weights.offload.group import Group, is_separate, ordinary_tensors
from omni_core.weights.offload.host import host_spaces
from omni_core.weights.offload.weight import Weight

_ALIGNMENT = 512  # What a device's allocator would give each weight.


def check(settings: Settings, parallel: Parallel) -> None:
    """The ranks that share a block must all run it."""
    if "dit" not in settings.offload.allgather or parallel.weight_shares == 1:
        return
    if parallel.cfg > 1 or settings.cache is not None:
        other = "`cfg_parallel_size`" if parallel.cfg > 1 else "a step cache"
        raise InputError(
            f"All-gather offload of the denoiser cannot be combined with {other}, under which "
            "ranks may run different blocks. Use rank-local transfer (--offload layer)."
        )


class Gathered(Group):
    """Its weights lie end to end, and those bytes are divided equally."""

    def __init__(self, weights: Sequence[Weight], platform: Platform, team: RankGroup) -> None:
        super().__init__(weights, platform)
        self._team = team
        sizes = (w.parameter.nbytes + -w.parameter.nbytes % _ALIGNMENT for w in weights)
        *self._starts, total = accumulate(sizes, initial=0)
        self._share = -(-total // (team.size * _ALIGNMENT)) * _ALIGNMENT
        self.pieces: list[tuple[int, Tensor]] = []
        """This rank's bytes, and where they belong."""
        self.pinned = False
        self._gathering: Any = None

    def spans(self) -> list[tuple[Weight, int, range]]:
        """Each weight that reaches into this rank's share, its start, and its bytes in there."""
        first, last = self._team.rank * self._share, (self._team.rank + 1) * self._share
        found = (
            (w, start, range(max(first - start, 0), min(last - start, w.parameter.nbytes)))
            for w, start in zip(self.weights, self._starts, strict=True)
        )
        return [span for span in found if span[2]]

    def prefetch(self, stream: AbstractContextManager[Any] | None) -> None:
        """Whether it gathers never depends on what is pinned, which may differ among ranks."""
        if self._coming or self.loaded or not self._share:
            return
        with ordinary_tensors():
            layout = torch.empty(self._team.size * self._share, dtype=torch.uint8, device="meta")
            if is_separate(self.platform):
                whole = torch.empty_like(layout, device=self.device)
            else:
                whole = short_lived_like(layout, torch.uint8)

            def fetch() -> None:
                for start, piece in self.pieces:
                    whole[start : start + len(piece)].copy_(piece, non_blocking=self.pinned)
                own = whole.view(self._team.size, -1)[self._team.rank]
                self._gathering = self._team.all_gather(whole, own, async_op=True)

            copies = [
                whole[start : start + w.parameter.nbytes].view(w.parameter.dtype).view(w.base.shape)
                for w, start in zip(self.weights, self._starts, strict=True)
            ]
            if stream is not None and self.pinned:
                self._coming = copies, self._on_stream(stream, fetch)
            else:
                fetch()
                self._coming = copies, self._gathering

    def load(self) -> None:
        self.prefetch(None)
        super().load()

    def _arrivals(self) -> list[Tensor]:
        gathering, self._gathering = self._gathering, None
        if gathering is not None:
            gathering.wait()
        return super()._arrivals()


def keep_shares(groups: Sequence[Gathered], platform: Platform, pin: bool) -> None:
    """Reads only this rank's part of each weight, and leaves none of the file's pages mapped."""
    spans = [(group, *span) for group in groups for span in group.spans()]
    spaces = host_spaces([len(span[-1]) for span in spans], platform, pin)
    for (group, weight, start, own), (space, pinned) in zip(spans, spaces, strict=True):
        dtype = weight.parameter.dtype
        values = weight.base.reshape(-1)[own.start // dtype.itemsize : own.stop // dtype.itemsize]
        space.view(dtype).copy_(values)
        weight.release()
        group.pieces.append((start + own.start, space))
        group.pinned = pinned  # Those that are not pinned come last.
