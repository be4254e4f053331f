"""Divides one device's memory among the stages that use it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from omni_core.api import MemoryEstimate
from omni_core.planning.margin import margin

_CONTEXT_BYTES = 2**29
_LARGEST_CONTEXT_SHARE = 1 / 16


@dataclass(frozen=True)
class MemoryClaim:
    """A MemoryClaim is what one replica asks of one device."""

    estimate: MemoryEstimate | None
    fraction: float | None = None
    """Its `gpu_memory_utilization`, if the user gave one. It then takes exactly that."""

    def levels(self, total: float) -> tuple[float, float, float]:
        """Returns what it needs, prefers and could use, of a device with so many bytes."""
        if self.fraction is not None and math.isfinite(total):
            fixed = self.fraction * total
            return fixed, fixed, fixed
        if self.estimate is None:
            return 0, math.inf, math.inf
        preferred = max(self.estimate.needed_bytes, self.estimate.preferred_bytes)
        return self.estimate.needed_bytes, preferred, max(preferred, self.estimate.useful_bytes)

    def needed_bytes(self, total: float) -> int:
        """Returns the least that it takes of a device with so many bytes, or 0 if unknown."""
        return int(self.levels(total)[0])

    @property
    def is_unknown(self) -> bool:
        """Whether nothing says how much it will take."""
        return self.estimate is None and self.fraction is None


def context_bytes(total: float) -> int:
    """Returns what a process takes of an accelerator by opening it and loading its libraries."""
    return int(min(_CONTEXT_BYTES, _LARGEST_CONTEXT_SHARE * total))


def unshared_cache_room(free: int, total: float, step_bytes: int) -> int:
    """Returns what the KV cache of an embedded engine with no share may take of an accelerator.

    Half of what its weights leave stays free, since another model or server may start later.
    """
    return min(free // 2, free - margin(total, is_accelerator=True) - step_bytes)


def divide(claims: Sequence[MemoryClaim], total: float, usable: float) -> list[int]:
    """Returns each claim's share of the `usable` bytes. None gets less than it needs.

    A claim of unknown size prefers everything, so beside it no other gets more than it prefers.
    """
    needed, preferred, useful = zip(*(claim.levels(total) for claim in claims), strict=True)
    shares = _fill(_fill(needed, preferred, usable), useful, usable)
    return [int(share) for share in shares]


def _fill(shares: Sequence[float], limits: Sequence[float], usable: float) -> list[float]:
    """Adds equal parts of what is spare to the shares. What one cannot use goes to the others."""
    filled = list(shares)
    spare = max(usable - sum(shares), 0)
    modest_first = sorted(range(len(shares)), key=lambda index: limits[index] - shares[index])
    for position, index in enumerate(modest_first):
        addition = min(limits[index] - shares[index], spare / (len(shares) - position))
        filled[index] += addition
        spare -= addition
    return filled
