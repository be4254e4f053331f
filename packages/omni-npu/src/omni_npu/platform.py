"""Ascend NPUs, through torch_npu."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from omni_core.api import InputError, Kernel, OmniError, Platform, Problem, chunked_attention_kernel
from omni_core.plugin import Default
from omni_npu.architectures import is_first_generation
from omni_npu.kernels import attention, fused, linear, paged_attention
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

    def default_dtype(self) -> Default | None:
        if not is_first_generation(self.architecture()):
            return None
        return Default("float16", f"the {self.architecture()} has no bfloat16")

    def check_dtype(self, dtype: torch.dtype) -> str | None:
        name = self.architecture()
        if not is_first_generation(name):
            return None
        if dtype == torch.bfloat16:
            raise InputError(f"The {name} cannot compute in bfloat16. Choose the dtype float16.")
        return (
            f"The {name} multiplies in float16, and saturates where other devices give infinity. "
            "So omni cannot notice a model that overflows: compare a new model's results with a "
            "CPU's."
        )

    def kernels(self) -> Sequence[Kernel]:
        def slower_than_torch(problem: Problem) -> str | None:
            is_needed = is_first_generation(self.architecture())
            return None if is_needed else "it is for chips that have no fusion attention"

        math = replace(chunked_attention_kernel("npu.math"), slower=slower_than_torch)
        paged = paged_attention.kernel(self.architecture)
        return attention.kernel(self.architecture), math, paged, *fused.KERNELS, linear.KERNEL
