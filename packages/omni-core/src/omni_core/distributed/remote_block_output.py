"""A block's output, which stays with the block's owner until another rank needs it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from omni_core.api import OmniError
from omni_core.mesh.rank_group import RankGroup


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        dense = torch.empty_like(tensor, device="meta")
        return cls(tuple(dense.shape), dense.stride(), dense.dtype, tensor.device.type)


class Courier:
    def __init__(self, team: RankGroup) -> None:
        self.team = team
        self.is_alone = False
        """While this rank runs a block, the others cannot join it in a collective."""

    def send(self, value: Tensor | None, layout: Layout, owner: int) -> Tensor:
        """Only the owner has the value. Its strides are kept, since they steer kernels."""
        if self.is_alone:
            raise OmniError(
                "A block reads another rank's output that is not among its arguments. Leave "
                "`pipeline_parallel_size` out for this model."
            )
        size = torch.Size(layout.shape).numel()
        flat = torch.empty(size, dtype=layout.dtype, device=layout.device_type)
        whole = flat.as_strided(layout.shape, layout.stride)
        if value is not None:
            whole.copy_(value)
        self.team.broadcast(flat.view(torch.uint8), owner)
        return whole


class RemoteBlockOutput(Tensor):
    """Every rank has one in the output's place, the owner too. They all run the same code between
    blocks, so they all reach its first use together, and that is when it is sent."""

    courier: Courier
    owner: int
    form: Layout
    value: Tensor | None

    @classmethod
    def of(cls, courier: Courier, owner: int, form: Layout, value: Tensor | None) -> Self:
        made = torch.empty(0, dtype=form.dtype, device=form.device_type).as_subclass(cls)
        vars(made).update(courier=courier, owner=owner, form=form, value=value)
        return made

    def fetch(self) -> Tensor:
        """It then becomes a plain tensor, since kernels refuse subclasses."""
        if self.courier.is_alone and self.value is not None:
            return self.value
        value = self.courier.send(self.value, self.form, self.owner)
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        self.data = value
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(fetched, (args, kwargs or {}))
        return function(*args, **kwargs)


def fetched(value: Any) -> Any:
    return value.fetch() if isinstance(value, RemoteBlockOutput) else value
