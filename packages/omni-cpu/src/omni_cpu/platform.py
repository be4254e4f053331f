"""The CPU platform: picks an instruction set, and offers the kernels compiled for it."""

import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from omni_core.api import Kernel, OmniError, Platform, QuantizedWeight
from omni_core.plugin import Host
from omni_cpu import _native, gguf_weights, recording
from omni_cpu.kernels import attention, block_sparse, convolution, decoding, fused, gemm
from omni_cpu.quota import keep_within_quota


class CpuPlatform(Platform):
    """Runs on the processor, with the best instruction set that it has, or `OMNI_CPU_ISA`."""

    device_type = "cpu"

    def __init__(self) -> None:
        self._isa = os.environ.get("OMNI_CPU_ISA") or _native.INSTRUCTION_SETS[0]

    def confirm(self) -> None:
        if self._isa not in _native.INSTRUCTION_SETS:
            raise OmniError(
                f"OMNI_CPU_ISA is {self._isa!r}, but this processor runs "
                f"{', '.join(_native.INSTRUCTION_SETS)}; set it to one of those, or unset it"
            )
        keep_within_quota(Host())

    def architecture(self) -> str:
        return self._isa

    def kernels(self) -> Sequence[Kernel]:
        proven = platform.machine() == "x86_64"  # Arm has run only under emulation.
        return (
            attention.kernel(self._isa, proven),
            block_sparse.kernel(self._isa, proven),
            convolution.kernel(self._isa, proven),
            *fused.kernels(self._isa, proven),
            *gemm.kernels(self._isa, proven),
            *decoding.kernels(self._isa, proven),
        )

    def repack(self, weight: QuantizedWeight) -> QuantizedWeight:
        return gguf_weights.interleave(weight)

    def read_through(self, tensor: torch.Tensor) -> None:
        memory = tensor.detach().reshape(-1).view(torch.uint8)
        _native.read_memory(self._isa, torch.get_num_threads(), to_dlpack(memory))

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        return recording.capture(work)

    def kernel_memory(self) -> tuple[int, int]:
        return _native.scratch_bytes(), _native.SCRATCH_CAP_BYTES * torch.get_num_threads()
