"""NVIDIA GPUs, through torch.cuda."""

import torch

from omni_core.api import OmniError, Platform
from omni_cuda.probe import INSTALL_TORCH


class CudaPlatform(Platform):
    device_type = "cuda"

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
