"""Ranks that share one kind of work, and their collectives."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# Its older name is deprecated.
all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Team:
    """Every member must make the same collective calls, in the same order. Ranks count from 0
    within the team, and tensors are contiguous and on the platform's device."""

    def __init__(self, members: Sequence[int] = (0,), me: int = 0, group: Any = None) -> None:
        self.members, self.group = members, group
        self.rank, self.size = members.index(me), len(members)
        self.calls = 0
        """Members whose counts differ after a request are out of step, and are restarted."""

    def all_gather(self, output: Tensor, part: Tensor, async_op: bool = False) -> Any:
        """`output` takes the parts, which are equal in size, joined along the first dimension."""
        self.calls += 1
        return all_gather(output, part, self.group, async_op)

    def all_to_all(
        self,
        output: Tensor,
        parts: Tensor,
        output_sizes: list[int] | None = None,
        part_sizes: list[int] | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sizes are along the first dimension."""
        self.calls += 1
        return dist.all_to_all_single(output, parts, output_sizes, part_sizes, self.group, async_op)

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        self.calls += 1
        dist.broadcast(tensor, self.members[source], self.group)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self.calls += 1
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def each(self, value: T) -> list[T]:
        """Every member's small Python value."""
        if self.size == 1:
            return [value]
        self.calls += 1
        values = [value] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def told_by(self, source: int, value: T) -> T:
        """One member's Python value."""
        self.calls += 1
        box = [value]
        dist.broadcast_object_list(box, self.members[source], self.group)
        return box[0]
