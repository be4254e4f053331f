"""How much memory new tensors can take."""

import psutil
import torch

from omni_core.api import Platform
from omni_core.plugin import Host
from omni_core.plugin.container import within_limits

HOST = torch.device("cpu")


def free_on_device(platform: Platform) -> int:
    """Includes what torch's allocator holds and does not use."""
    module = getattr(torch, platform.device_type, None)
    idle = 0
    if module is not None and hasattr(module, "memory_reserved"):
        idle = module.memory_reserved() - module.memory_allocated()
    return platform.memory()[0] + idle


def free_on_host() -> int:
    machine = psutil.virtual_memory()
    return within_limits(Host(), machine.available, machine.total)[0]
