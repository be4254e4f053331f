"""Keeps one prompt's samples from taking all of vLLM's slots. Nothing here imports vLLM."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

_SPARE_SHARE = 1 / 16  # Of the slots, kept for prompts that have none yet.


class SequenceSlots:
    """Decides when each sample may be handed to vLLM.

    vLLM starts sequences in the order of arrival, and never stops one to let another start. So the
    samples that would fill its last slots wait here, where another prompt can pass them.
    """

    def __init__(self, max_num_seqs: int) -> None:
        spare = max(int(max_num_seqs * _SPARE_SHARE), 1)
        self._open_to_all = max_num_seqs - spare
        self._slots_by_group = Counter[Hashable]()
        self._slots_in_use = 0
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def hold(self, group: Hashable) -> AsyncIterator[None]:
        """Holds a slot for one sample. `group` names its prompt, whose first sample never waits."""
        while group in self._slots_by_group and self._slots_in_use >= self._open_to_all:
            await self._freed.wait()
        self._slots_by_group[group] += 1
        self._slots_in_use += 1
        try:
            yield
        finally:
            self._slots_in_use -= 1
            self._slots_by_group[group] -= 1
            if not self._slots_by_group[group]:
                del self._slots_by_group[group]
            self._freed.set()  # This wakes all that wait now, in their order.
            self._freed.clear()
