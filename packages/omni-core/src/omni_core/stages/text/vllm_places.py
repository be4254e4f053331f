"""Keeps one prompt's samples from taking all of vLLM's places. Nothing here imports vLLM."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

_SPARE_SHARE = 1 / 16


class Places:
    """vLLM starts sequences in the order of arrival, and never stops one to let another start.

    So the samples that would fill its last places wait here, where another prompt can pass them.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self._shared = max_num_seqs - max(int(max_num_seqs * _SPARE_SHARE), 1)
        self._held = Counter[Hashable]()
        self._total = 0
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def hold(self, group: Hashable) -> AsyncIterator[None]:
        """The samples of one prompt are a group. One that holds no place never waits."""
        while group in self._held and self._total >= self._shared:
            await self._freed.wait()
        self._held[group] += 1
        self._total += 1
        try:
            yield
        finally:
            self._total -= 1
            self._held[group] -= 1
            if not self._held[group]:
                del self._held[group]
            self._freed.set()  # This wakes all that wait now, in their order.
            self._freed.clear()
