"""Intel GPUs, through torch.xpu."""

from collections.abc import Sequence

import torch

from omni_core.api import Kernel, OmniError, Platform
from omni_xpu.kernels import flash, ipex, linear, sdpa
from omni_xpu.probe import INSTALL_TORCH


class XpuPlatform(Platform):
    """Runs on Intel GPUs, and offers the kernels that are written for them."""

    device_type = "xpu"
    graph_class = "XPUGraph"

    def confirm(self) -> None:
        if torch.version.xpu is None:  # torch.xpu exists in every build.
            raise OmniError(f"torch {torch.__version__} was built without XPU. {INSTALL_TORCH}")
        if self.device_count() == 0:
            raise OmniError(
                "torch sees no GPU. Check ZE_AFFINITY_MASK, that the Level Zero driver is "
                "installed, and that you are in the group `render`."
            )

    def architecture(self) -> str:
        return str(torch.xpu.get_device_name())

    def event(self) -> torch.Event:
        event = torch.Event("xpu")  # A torch.Stream silently does not wait for a torch.xpu.Event.
        event.record()
        return event

    def kernels(self) -> Sequence[Kernel]:
        return flash.kernel(self.architecture), sdpa.KERNEL, ipex.KERNEL, *linear.KERNELS
