"""Ascend NPUs, through torch_npu."""

from collections.abc import Sequence

import torch

from omni_core.api import Kernel, OmniError, Platform
from omni_npu.kernels import attention, fused, linear
from omni_npu.probe import INSTALL, VISIBILITY


class NpuPlatform(Platform):
    """Runs on Ascend NPUs, and offers the kernels that are written for them."""

    device_type = "npu"
    graph_class = "NPUGraph"

    def confirm(self) -> None:
        try:
            import torch_npu  # noqa: F401  (it adds the device type to torch)
        except (ImportError, OSError, RuntimeError) as error:
            raise OmniError(
                f"torch_npu does not load ({error}). {INSTALL} Then source CANN's set_env.sh."
            ) from error
        if self.device_count() == 0:
            raise OmniError(
                "torch sees no NPU. Check that `npu-smi info` works, and that a stage's `devices` "
                f"and {VISIBILITY} are in ascending order."
            )

    def architecture(self) -> str:
        return str(torch.get_device_module("npu").get_device_name())

    def kernels(self) -> Sequence[Kernel]:
        return attention.KERNEL, *fused.KERNELS, linear.KERNEL
