"""NVIDIA GPUs, through torch.cuda."""

from collections.abc import Sequence
from types import MappingProxyType

import torch

import omni_triton
from omni_core.api import Kernel, OmniError, Platform
from omni_core.plugin import Default
from omni_cuda.architectures import AMPERE_AND_LATER, LARGE_SHARED_MEMORY, WITH_FP8, has_bfloat16
from omni_cuda.kernels import cudnn, efficient, fa3, flash
from omni_cuda.probe import INSTALL_TORCH


class CudaPlatform(Platform):
    """Runs on NVIDIA GPUs, and offers the kernels that are written for them."""

    device_type = "cuda"
    graph_class = "CUDAGraph"
    # By default, another thread's allocation would break a capture.
    graph_options = MappingProxyType({"capture_error_mode": "thread_local"})

    def confirm(self) -> None:
        if torch.version.cuda is None:  # A ROCm build also answers to torch.cuda.
            raise OmniError(f"torch {torch.__version__} was built without CUDA. {INSTALL_TORCH}")
        if self.device_count() == 0:
            raise OmniError(
                "torch sees no GPU. Check that `nvidia-smi` works, and that the driver supports "
                f"CUDA {torch.version.cuda}."
            )

    def architecture(self) -> str:
        major, minor = torch.cuda.get_device_capability()
        return f"sm_{major}{minor}"

    def default_dtype(self) -> Default | None:
        if has_bfloat16(self.architecture()):
            return None
        return Default("float16", f"{self.architecture()} has no bfloat16, which came with Ampere")

    def check_dtype(self, dtype: torch.dtype) -> str | None:
        if dtype != torch.bfloat16 or has_bfloat16(self.architecture()):
            return None
        return (
            f"{self.architecture()} only emulates bfloat16, which is slow. cuDNN has no "
            "convolution for it, and vLLM refuses it. Use float16, unless the model overflows."
        )

    def kernels(self) -> Sequence[Kernel]:
        def pipeline_depth() -> int:
            return 3 if self.architecture() in LARGE_SHARED_MEMORY else 2

        triton_kernels = omni_triton.kernels(AMPERE_AND_LATER, pipeline_depth)
        linear_kernels = omni_triton.linear_kernels(
            AMPERE_AND_LATER, WITH_FP8, pipeline_depth, caps_registers=True
        )
        attention = fa3.KERNEL, cudnn.KERNEL, flash.KERNEL, efficient.kernel(self.architecture)
        return *attention, *triton_kernels, *linear_kernels
