"""AMD GPUs. torch drives them through torch.cuda."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType

import torch

import omni_triton
from omni_core.api import Kernel, OmniError, Platform, Problem, chunked_attention_kernel
from omni_core.plugin import Default
from omni_rocm.architectures import WITH_FP8, WITH_FUSED_ATTENTION, has_bfloat16
from omni_rocm.kernels import flash, sdpa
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
                "`render` and `video`. Under WSL, install librocdxg and set "
                "HSA_ENABLE_DXG_DETECTION=1."
            )

    def architecture(self) -> str:
        name: str = torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName
        return name.partition(":")[0]  # Features follow, as in "gfx942:sramecc+:xnack-".

    def default_dtype(self) -> Default | None:
        if has_bfloat16(self.architecture()):
            return None
        return Default("float16", f"{self.architecture()} has no bfloat16 instructions")

    def check_dtype(self, dtype: torch.dtype) -> str | None:
        if dtype != torch.bfloat16 or has_bfloat16(self.architecture()):
            return None
        return (
            f"{self.architecture()} only emulates bfloat16, which is slow. Use float16, unless the "
            "model overflows."
        )

    def kernels(self) -> Sequence[Kernel]:
        def pipeline_depth() -> int:
            return 1  # There are 64 KiB of shared memory.

        has_fused_sdpa = cache(lambda: sdpa.is_fused(self.device()))
        triton_kernels = omni_triton.kernels(WITH_FUSED_ATTENTION, pipeline_depth)
        return (
            flash.AITER,
            flash.FLASH_ATTN,
            sdpa.kernel(self.architecture, has_fused_sdpa),
            # It declines nothing, since the reference uses an SDPA that is wrong on some GPUs.
            chunked_attention_kernel("rocm.math"),
            *(_covering_for_sdpa(kernel, has_fused_sdpa) for kernel in triton_kernels),
            *omni_triton.linear_kernels(WITH_FUSED_ATTENTION, WITH_FP8, pipeline_depth),
        )


def _covering_for_sdpa(kernel: Kernel, has_fused_sdpa: Callable[[], bool]) -> Kernel:
    """Has an attention kernel keep the calls that it leaves to SDPA, where that is not fused."""
    usual_rule = kernel.slower
    if kernel.operator != "attention" or usual_rule is None:
        return kernel

    def slower(problem: Problem) -> str | None:
        return usual_rule(problem) if has_fused_sdpa() else None

    return replace(kernel, slower=slower)
