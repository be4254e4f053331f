"""The platform contract: one kind of device, and the kernels for it."""

from collections.abc import Sequence
from typing import Any

import torch

from omni_core.api.kernel import Kernel
from omni_core.plugin import OmniError


class Platform:
    """Each method has a default built on torch's module for `device_type`."""

    device_type: str

    def confirm(self) -> None:
        """Raises, with the remedy, unless this process can use the device that the probe saw."""
        if self.device_count() == 0:
            raise OmniError(f"torch sees no {self.device_type} device; check the driver")

    def device_count(self) -> int:
        return int(self._module.device_count()) if self._module.is_available() else 0

    def device(self) -> torch.device:
        """Where models are placed."""
        return torch.device(self.device_type)

    def architecture(self) -> str:
        """The name that `Limits.architectures` is matched against, such as "sm_90"."""
        return "generic"

    def memory(self) -> tuple[int, int]:
        """Free and total bytes on the current device."""
        if self.device_type == "cpu":
            import psutil

            host = psutil.virtual_memory()
            return host.available, host.total
        free, total = self._module.mem_get_info()
        return free, total

    def synchronize(self) -> None:
        """Waits for the work queued on the current device."""
        self._module.synchronize()

    def kernels(self) -> Sequence[Kernel]:
        """Best first. The core puts its reference kernels after them."""
        return ()

    def kernel_memory(self) -> tuple[int, int]:
        """Bytes that kernels keep between calls (packed weights and scratch), and their cap."""
        return 0, 0

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device_type)
