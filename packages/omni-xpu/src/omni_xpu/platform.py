"""Intel GPUs, through torch.xpu."""

from collections.abc import Sequence

import psutil
import torch

from omni_core.api import Kernel, OmniError, Platform
from omni_core.plugin import Default
from omni_xpu.kernels import flash, ipex, linear, paged_attention, sdpa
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

    def default_dtype(self) -> Default | None:
        if _has_bfloat16():
            return None
        return Default("float16", f"the {self.architecture()} has no bfloat16 instructions")

    def check_dtype(self, dtype: torch.dtype) -> str | None:
        if dtype != torch.bfloat16 or _has_bfloat16():
            return None
        return (
            f"The {self.architecture()} only emulates bfloat16, which is slow. Use float16, unless "
            "the model overflows."
        )

    def memory(self) -> tuple[int, int]:
        try:
            return super().memory()
        except RuntimeError:  # The driver does not say, on integrated graphics and under WSL.
            return _estimated_memory()

    def event(self) -> torch.Event:
        event = torch.Event("xpu")  # A torch.Stream silently does not wait for a torch.xpu.Event.
        event.record()
        return event

    def kernels(self) -> Sequence[Kernel]:
        return (
            flash.kernel(self.architecture),
            sdpa.KERNEL,
            ipex.KERNEL,
            paged_attention.kernel(self.architecture),
            *linear.KERNELS,
        )


def _has_bfloat16() -> bool:
    # Either is enough: Lunar Lake is reported to deny the conversions, yet is fast in bfloat16.
    device = torch.xpu.get_device_properties()
    return bool(device.has_bfloat16_conversions or device.has_subgroup_matrix_multiply_accumulate)


def _estimated_memory() -> tuple[int, int]:
    """Returns the free and total bytes, with no knowledge of what other processes hold."""
    device = torch.xpu.get_device_properties()
    free = max(device.total_memory - torch.xpu.memory_reserved(), 0)
    if getattr(device, "is_integrated_gpu", True):  # An older torch does not say.
        free = min(free, psutil.virtual_memory().available)  # It shares the host's memory.
    return free, device.total_memory
