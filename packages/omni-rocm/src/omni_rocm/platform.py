"""AMD GPUs. torch drives them through torch.cuda."""

from collections.abc import Sequence
from types import MappingProxyType

import torch

import omni_triton
from omni_core.api import Kernel, OmniError, Platform
from omni_rocm.architectures import WITH_FP8, WITH_FUSED_ATTENTION
from omni_rocm.kernels import flash, math, sdpa
from omni_rocm.probe import INSTALL_TORCH


class RocmPlatform(Platform):
    """Runs on AMD GPUs, and offers the kernels that are written for them."""

    device_type = "cuda"
    graph_class = "CUDAGraph"
    # By default, another thread's allocation would break a capture.
    graph_options = MappingProxyType({"capture_error_mode": "thread_local"})

    def confirm(self) -> None:
        if torch.version.hip is None:
            raise OmniError(f"torch {torch.__version__} was built without ROCm. {INSTALL_TORCH}")
        if self.device_count() == 0:
            raise OmniError(
                "torch sees no GPU. Check that `rocminfo` works, and that you are in the groups "
                "`render` and `video`."
            )

    def architecture(self) -> str:
        name: str = torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName
        return name.partition(":")[0]  # Features follow, as in "gfx942:sramecc+:xnack-".

    def kernels(self) -> Sequence[Kernel]:
        def pipeline_depth() -> int:
            return 1  # There are 64 KiB of shared memory.

        return (
            flash.AITER,
            flash.FLASH_ATTN,
            sdpa.kernel(self.architecture),
            math.KERNEL,
            *omni_triton.kernels(WITH_FUSED_ATTENTION, pipeline_depth),
            *omni_triton.linear_kernels(WITH_FUSED_ATTENTION, WITH_FP8, pipeline_depth),
        )
