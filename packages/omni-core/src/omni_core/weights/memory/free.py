"""Measures how much memory new tensors can take."""

from collections.abc import Iterable

import psutil
import torch
from torch import nn

from omni_core.api import Platform
from omni_core.plugin import Host
from omni_core.plugin.container import within_limits
from omni_core.weights.memory.pages import is_mapped

HOST = torch.device("cpu")


def free_on_device(platform: Platform) -> int:
    """Returns the device's free bytes, with those that torch's allocator holds unused."""
    module = getattr(torch, platform.device_type, None)
    unused = 0
    if module is not None and hasattr(module, "memory_reserved"):
        unused = module.memory_reserved() - module.memory_allocated()
    return platform.memory()[0] + unused


def room_for(models: Iterable[nn.Module], platform: Platform) -> int:
    """Returns the device's free bytes, with those that these models' weights hold there now."""
    weights = {weight for model in models for weight in model.parameters()}
    return free_on_device(platform) + sum(
        weight.nbytes
        for weight in weights
        if weight.device.type == platform.device_type and not (weight.is_cpu and is_mapped(weight))
    )


def release_unused(platform: Platform) -> None:
    """Gives the memory that torch's allocator holds unused back to the device's other users."""
    module = getattr(torch, platform.device_type, None)
    if module is not None and hasattr(module, "empty_cache"):
        module.empty_cache()


def free_on_host() -> int:
    """Returns the host's free bytes, within a container's limit."""
    machine = psutil.virtual_memory()
    return within_limits(Host(), machine.available, machine.total)[0]
