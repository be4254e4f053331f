"""Measures how much memory new tensors can take."""

import psutil
import torch

from omni_core.api import Platform
from omni_core.plugin import Host
from omni_core.plugin.container import within_limits

HOST = torch.device("cpu")


def free_on_device(platform: Platform) -> int:
    """Returns the device's free bytes, with those that torch's allocator holds unused."""
    module = getattr(torch, platform.device_type, None)
    unused = 0
    if module is not None and hasattr(module, "memory_reserved"):
        unused = module.memory_reserved() - module.memory_allocated()
    return platform.memory()[0] + unused


def free_on_host() -> int:
    """Returns the host's free bytes, within a container's limit."""
    machine = psutil.virtual_memory()
    return within_limits(Host(), machine.available, machine.total)[0]
