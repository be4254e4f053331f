"""Keeps a record for each parameter, whose values are made from a base that is never written.

A LoRA is applied to a copy of the base, and a copy is dropped rather than moved back. So no failure
or interrupt can leave a weight changed for good.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.internals.torch_tensors import write_count
from omni_core.weights.memory.free import HOST
from omni_core.weights.memory.heap import short_lived_like
from omni_core.weights.memory.pages import release

_ATTRIBUTE = "_omni_weight"


class WeightEdit(Protocol):
    """A WeightEdit is what LoRAs do to one weight."""

    def apply(self, weight: Tensor) -> None:
        """Changes the weight in place."""

    def to(self, device: torch.device) -> "WeightEdit":
        """Returns the same edit, with its tensors on the device."""


class Weight:
    """A Weight knows a parameter's base values, its LoRA edit, and where it is kept."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.edit: WeightEdit | None = None
        self.group: Any = None
        """The `WeightGroup` with which it loads, while it is offloaded."""
        self.pinned = False
        """Whether its base is in pinned memory."""
        self.from_file = False
        """Whether its base is the checkpoint's mapped tensor, whose cast the loader deferred.

        Such a base takes no memory, so it is kept even while the parameter is resident."""
        self.is_elsewhere = False
        """Whether only another rank has its values."""
        self._base: Tensor | None = None  # None while the parameter itself holds the base.
        self._write_count = 0

    @property
    def base(self) -> Tensor:
        """Its values without any edit, perhaps in the checkpoint's dtype."""
        return self.parameter.data if self._base is None else self._base

    @property
    def is_placeholder(self) -> bool:
        """Whether the parameter holds NaN because it is offloaded."""
        return self._base is not None and self.group is not None and not self.group.loaded

    def check_unchanged(self) -> None:
        """Refuses to go on if remaking the values from the base would lose a user's writes."""
        if self._was_written():
            raise InputError(
                "Weights were written while a LoRA was fused into them, so it cannot be removed. "
                "Load the model again, and next time pass `lora=[]` before changing its weights."
            )

    def keep_writes(self) -> None:
        """Makes the loaded copy the new base if its user wrote to it, as `load_state_dict` does."""
        if self.edit is None and self._was_written():
            self._base = self.parameter.data.to(HOST)
            self.pinned = False
            self.from_file = False

    def values_on(self, device: torch.device) -> Tensor:
        """Returns the values that the model computes with: the base, cast and edited."""
        base = self.base
        dtype = self.parameter.dtype
        is_edited = self.edit is not None
        if self.group and device == HOST and (is_edited or base.dtype != dtype):
            values = short_lived_like(base, dtype).copy_(base)
        else:
            values = base.to(device, dtype, non_blocking=self.pinned, copy=is_edited)
        if values is not base:
            self.release()
        return self.edited(values)

    def edited(self, copy: Tensor) -> Tensor:
        """Applies its edit, if it has one, to a copy of the base, and returns that copy."""
        if self.edit is not None:
            self.edit.apply(copy)
        return copy

    def assign(self, values: Tensor) -> None:
        """Puts these values in the parameter, and keeps the base aside."""
        self._base = self.base
        self._write_count = write_count(self.parameter)
        self.parameter.data = values

    def settle(self, device: torch.device) -> None:
        """Makes it resident on the device."""
        if self.is_elsewhere:
            self.parameter.data = self._nan(device)
            return
        if self.edit is not None and not self.base.is_cpu:
            # The device will hold the edited copy, so the base moves to the host.
            self.assign(self.parameter.data)
            self._base = self.base.to(HOST)
        self.assign(self.values_on(device))
        if self.edit is None and not self.from_file:
            self._base = None
            self.pinned = False

    def materialize(self) -> None:
        """Makes it an ordinary parameter where it is, for code that will move or write it."""
        self.settle(self.parameter.device)
        if self.edit is None:
            self._base = None
            self.from_file = False

    def rest(self, base: Tensor | None = None) -> None:
        """Leaves it on the host, with a new base if one is given.

        If the base is not what the model computes with, the parameter is filled with NaN, so that
        calling its layer from outside its block gives an obvious error.
        """
        if base is None:
            base = self.base
        if self.edit is None and base.dtype == self.parameter.dtype:
            self.parameter.data = base
            self._base = None
        else:
            self._base = base
            self.assign(self._nan(HOST))

    def leave_to_other_rank(self) -> None:
        """Leaves it to another rank, for good. Code that reads it here gets NaN."""
        self.release()
        self.parameter.data = self._nan(HOST)
        self._base = None
        self.edit = None
        self.is_elsewhere = True

    def leave_to_group(self) -> None:
        """Drops its base, since its group has taken the values. Unloaded, it holds NaN."""
        self.release()
        self.parameter.data = self._nan(self.group.device)
        self._base = None
        self.from_file = False
        if self.edit is not None:
            self.edit = self.edit.to(self.group.device)

    def release(self) -> None:
        """Gives back the memory of those pages of its base that can be read again from a file."""
        if self.base.is_cpu and not self.pinned:
            release(self.base)

    def _nan(self, device: torch.device) -> Tensor:
        # A quantized tensor holds integers. All ones are NaN, once it is read as a scale.
        value = torch.nan if self.parameter.is_floating_point() else -1
        nan = torch.full((), value, device=device).to(self.parameter.dtype)
        return nan.expand(self.base.shape)

    def _was_written(self) -> bool:
        return self._base is not None and write_count(self.parameter) != self._write_count


def weight_of(parameter: Tensor) -> Weight:
    """Returns a parameter's record, which is made on first use."""
    if _ATTRIBUTE not in vars(parameter):
        vars(parameter)[_ATTRIBUTE] = Weight(parameter)
    weight: Weight = vars(parameter)[_ATTRIBUTE]
    return weight


def forget(parameter: Tensor) -> None:
    """Drops a parameter's record, so that both are freed as soon as nothing else holds them."""
    vars(parameter).pop(_ATTRIBUTE, None)


def materialize(parameter: Tensor) -> None:
    """Applies a parameter's deferred cast and its LoRA, if it has either, without moving it."""
    if _ATTRIBUTE in vars(parameter):
        with ordinary_tensors():
            weight_of(parameter).materialize()


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leaves inference mode, since a parameter cannot take a tensor that was made in it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_elsewhere(tensor: Tensor) -> bool:
    """Returns whether only another rank has the tensor's values."""
    return _ATTRIBUTE in vars(tensor) and weight_of(tensor).is_elsewhere


def tracked(module: nn.Module) -> list[Weight]:
    """Returns the records of the parameters that a LoRA, a strategy or the loader has touched."""
    parameters = module.parameters()
    return [weight_of(parameter) for parameter in parameters if _ATTRIBUTE in vars(parameter)]
