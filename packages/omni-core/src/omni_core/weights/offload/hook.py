"""Tells a diffusers pipeline where an offloaded component runs."""

from typing import NoReturn

import torch
from torch import nn

from omni_core.api import InputError


class DeviceHook:
    """A DeviceHook stands where diffusers looks for accelerate's hook.

    Without one, a pipeline would put its inputs where the weights are waiting: on the host.
    """

    def __init__(self, device: torch.device) -> None:
        self.execution_device = device

    def detach_hook(self, module: nn.Module) -> NoReturn:
        """Refuses accelerate, which calls this before it starts to move the weights itself."""
        raise InputError("omni offloads this model. Call optimize(..., offload=False) first.")
