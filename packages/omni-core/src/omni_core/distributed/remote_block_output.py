"""Defines a block's output that stays on the block's rank until another rank needs it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from omni_core.api import OmniError
from omni_core.internals.torch_pytree import tree_map
from omni_core.mesh.rank_group import RankGroup


class ActivationLayout(NamedTuple):
    """Holds all that a rank needs to allocate a tensor that it is about to receive."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Returns the layout of a dense copy of the tensor, whose dimensions keep their order."""
        dense = torch.empty_like(tensor, device="meta")
        return cls(tuple(dense.shape), dense.stride(), dense.dtype, tensor.device.type)


class ActivationChannel:
    """Carries tensors between the ranks that share a denoiser's blocks."""

    def __init__(self, group: RankGroup) -> None:
        self.group = group
        self.is_running_block = False
        """While this rank runs a block, the others cannot join it in a collective."""

    def broadcast(self, value: Tensor | None, layout: ActivationLayout, owner: int) -> Tensor:
        """Returns, on every rank, a copy of the value that the rank `owner` has.

        Its strides are kept, since they steer kernels.
        """
        if self.is_running_block:
            raise OmniError(
                "A block reads another rank's output that is not among its arguments. Leave "
                "`pipeline_parallel_size` out for this model."
            )
        size = torch.Size(layout.shape).numel()
        flat = torch.empty(size, dtype=layout.dtype, device=layout.device_type)
        tensor = flat.as_strided(layout.shape, layout.stride)
        if value is not None:
            tensor.copy_(value)
        self.group.broadcast(flat.view(torch.uint8), owner)
        return tensor


class RemoteBlockOutput(Tensor):
    """Stands in for a block's output on every rank, the owner too, until its first use.

    All ranks run the same code between blocks, so they reach that use together. Then it is sent.
    """

    channel: ActivationChannel
    owner: int
    value_layout: ActivationLayout
    value: Tensor | None
    """The output itself, which only the owner has."""

    @classmethod
    def of(
        cls, channel: ActivationChannel, owner: int, layout: ActivationLayout, value: Tensor | None
    ) -> Self:
        """Returns a stand-in for a tensor of this layout that the rank `owner` has computed."""
        stand_in = torch.empty(0, dtype=layout.dtype, device=layout.device_type).as_subclass(cls)
        vars(stand_in).update(channel=channel, owner=owner, value_layout=layout, value=value)
        return stand_in

    def fetch(self) -> Tensor:
        """Receives the output, and turns into it: a plain tensor, as kernels refuse subclasses."""
        if self.channel.is_running_block and self.value is not None:
            return self.value
        value = self.channel.broadcast(self.value, self.value_layout, self.owner)
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        self.data = value
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(fetch_remote, (args, kwargs or {}))
        return function(*args, **kwargs)


def fetch_remote(value: Any) -> Any:
    """Returns the tensor for which a `RemoteBlockOutput` stands, and any other value as it is."""
    return value.fetch() if isinstance(value, RemoteBlockOutput) else value
