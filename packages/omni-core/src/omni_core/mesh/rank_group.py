"""Provides the collective operations of ranks that share one kind of work."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from omni_core.mesh.serialization import decode, encode

T = TypeVar("T")

# Its older name is deprecated.
all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class RankGroup:
    """A RankGroup is a set of ranks that exchange tensors. By default it is one rank alone.

    Every member must make the same collective calls, in the same order. Ranks count from 0 within
    the group, and tensors must be contiguous and on the platform's device.
    """

    def __init__(self, members: Sequence[int] = (0,), me: int = 0, group: Any = None) -> None:
        """`members` and `me` are global ranks, and `process_group` is torch's group for them."""
        self.members = members
        self.process_group = group
        self.rank = members.index(me)
        self.size = len(members)
        self.calls = 0
        """Its collective calls so far. Members whose counts differ are out of step."""

    def all_gather(self, output: Tensor, part: Tensor, async_op: bool = False) -> Any:
        """Fills `output` with every member's equal part, joined along the first dimension."""
        self.calls += 1
        return all_gather(output, part, self.process_group, async_op)

    def all_to_all(
        self,
        output: Tensor,
        parts: Tensor,
        output_sizes: list[int] | None = None,
        part_sizes: list[int] | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sends each member its slice of `parts`. Sizes are along the first dimension."""
        self.calls += 1
        return dist.all_to_all_single(
            output, parts, output_sizes, part_sizes, self.process_group, async_op
        )

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Overwrites the tensor with that of the member `source`, and returns it."""
        self.calls += 1
        dist.broadcast(tensor, self.members[source], self.process_group)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        """Overwrites the tensor with the sum of every member's, and returns it."""
        self.calls += 1
        dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def all_gather_values(self, value: T) -> list[T]:
        """Returns every member's small value, which must be plain data (see `serialization`).

        torch's own collectives for objects would unpickle whatever reaches a rank's open port.
        """
        if self.size == 1:
            return [value]
        message = self._as_tensor(value)
        self.calls += 1
        lengths = message.new_empty(self.size, dtype=torch.int64)
        all_gather(lengths, lengths.new_tensor([len(message)]), self.process_group)
        padded = message.new_zeros(int(lengths.max()))
        padded[: len(message)] = message
        messages = message.new_empty(self.size * len(padded))
        all_gather(messages, padded, self.process_group)
        rows = zip(messages.view(self.size, -1), lengths.tolist(), strict=True)
        return [_as_value(row[:length]) for row, length in rows]

    def broadcast_value(self, source: int, value: T) -> T:
        """Returns one member's value, which must be plain data. The others' values are ignored."""
        is_source = self.rank == source
        message = self._as_tensor(value if is_source else None)
        self.calls += 1
        length = message.new_tensor([len(message)], dtype=torch.int64)
        dist.broadcast(length, self.members[source], self.process_group)
        if not is_source:
            message = message.new_empty(int(length))
        dist.broadcast(message, self.members[source], self.process_group)
        return value if is_source else _as_value(message)

    def _as_tensor(self, value: object) -> Tensor:
        """Returns its bytes, on a device that this group's backend can send from."""
        config = dist.get_backend_config(self.process_group)  # Such as "cpu:gloo,cuda:gloo".
        device_types = [pair.partition(":")[0] for pair in config.split(",")]
        message = torch.frombuffer(bytearray(encode(value)[0]), dtype=torch.uint8)
        return message.to("cpu" if "cpu" in device_types else device_types[0])


def _as_value(message: Tensor) -> Any:
    return decode(message.cpu().numpy().tobytes())
