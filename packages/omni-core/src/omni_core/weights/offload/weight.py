"""One parameter, whose values are made from a base that is never written.

An adapter is applied to a copy, and a copy is dropped, not moved back. So no failure or interrupt
can leave a weight changed for good.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.weights.memory.free import HOST
from omni_core.weights.memory.heap import short_lived_like
from omni_core.weights.memory.pages import release

_ATTRIBUTE = "_omni_weight"


class Edit(Protocol):
    def apply(self, weight: Tensor) -> None: ...

    def to(self, device: torch.device) -> "Edit": ...


class Weight:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.edit: Edit | None = None
        self.group: Any = None
        """Set while it is offloaded."""
        self.pinned = False
        self.from_file = False
        """Its base is the checkpoint's tensor in another dtype, which costs nothing to keep."""
        self.is_elsewhere = False
        """Another rank has its values."""
        self._base: Tensor | None = None  # None while the parameter itself holds the base.
        self._version = 0

    @property
    def base(self) -> Tensor:
        return self.parameter.data if self._base is None else self._base

    @property
    def is_placeholder(self) -> bool:
        return self._base is not None and self.group is not None and not self.group.loaded

    def check_unchanged(self) -> None:
        if self._base is not None and self._writes() != self._version:
            raise InputError(
                "Weights were written while a LoRA was fused into them, so it cannot be removed. "
                "Load the model again, and next time pass `lora=[]` before changing its weights."
            )

    def keep_writes(self) -> None:
        """Takes what its user wrote to the loaded copy, as by `load_state_dict`, as the base."""
        if self.edit is None and self._base is not None and self._writes() != self._version:
            self._base, self.pinned, self.from_file = self.parameter.data.to(HOST), False, False

    def made_on(self, device: torch.device) -> Tensor:
        """The values that the model computes with."""
        base, dtype, edited = self.base, self.parameter.dtype, self.edit is not None
        if self.group and device == HOST and (edited or base.dtype != dtype):
            value = short_lived_like(base, dtype).copy_(base)
        else:
            value = base.to(device, dtype, self.pinned, copy=edited)
        if value is not base:
            self.release()
        return self.edited(value)

    def edited(self, copy: Tensor) -> Tensor:
        if self.edit is not None:
            self.edit.apply(copy)
        return copy

    def show(self, value: Tensor) -> None:
        self._base, self._version = self.base, self._writes()
        self.parameter.data = value

    def settle(self, device: torch.device) -> None:
        """Makes it resident."""
        if self.is_elsewhere:
            self.parameter.data = self._nan(device)
            return
        if self.edit is not None and not self.base.is_cpu:
            self.show(self.parameter.data)
            self._base = self.base.to(HOST)
        self.show(self.made_on(device))
        if self.edit is None and not self.from_file:
            self._base, self.pinned = None, False

    def rest(self, base: Tensor | None = None) -> None:
        """Leaves it on the host, with a new base if one is given. Where the base is not what the
        model computes with, a layer that is called from outside its block gives NaN."""
        self._base = base = self.base if base is None else base
        if self.edit is None and base.dtype == self.parameter.dtype:
            self.parameter.data, self._base = base, None
        else:
            self.show(self._nan(HOST))

    def give_up(self) -> None:
        """Leaves it to another rank, for good. Code that reads it here gets NaN."""
        self.release()
        self.parameter.data = self._nan(HOST)
        self._base, self.edit, self.is_elsewhere = None, None, True

    def _nan(self, device: torch.device) -> Tensor:
        nan = torch.full((), torch.nan, dtype=self.parameter.dtype, device=device)
        return nan.expand(self.base.shape)

    def release(self) -> None:
        if self.base.is_cpu and not self.pinned:
            release(self.base)

    def _writes(self) -> int:
        return 0 if self.parameter.is_inference() else self.parameter._version


def weight_of(parameter: Tensor) -> Weight:
    if _ATTRIBUTE not in vars(parameter):
        vars(parameter)[_ATTRIBUTE] = Weight(parameter)
    weight: Weight = vars(parameter)[_ATTRIBUTE]
    return weight


def is_elsewhere(tensor: Tensor) -> bool:
    return _ATTRIBUTE in vars(tensor) and weight_of(tensor).is_elsewhere


def tracked(module: nn.Module) -> list[Weight]:
    """Only those that an adapter, a strategy or the loader has touched."""
    return [vars(p)[_ATTRIBUTE] for p in module.parameters() if _ATTRIBUTE in vars(p)]
