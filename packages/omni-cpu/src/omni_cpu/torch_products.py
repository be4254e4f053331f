"""What torch's own matrix products can do here. It has no public names for most of that."""

import os

import torch
from torch import Tensor

from omni_cpu import _native


def has_amx() -> bool:
    """Returns whether torch's int8 product runs on Intel's matrix extensions."""
    # Below VNNI oneDNN saturates, so it is not used once its instruction set has been capped.
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    is_allowed = cap.upper() in ("DEFAULT", "ALL") or "AMX" in cap.upper()
    is_present = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
    return is_allowed and is_present and torch.backends.mkldnn.is_available()


def has_bfloat16() -> bool:
    """Returns whether torch multiplies bfloat16 with instructions made for it."""
    if not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also claims bfloat16 on plain AVX-512, where it only emulates it.
    is_present = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return is_present and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_mkl_on_intel() -> bool:
    """Returns whether torch's float32 product is MKL's, on a processor that it is tuned for."""
    return _native.IS_INTEL and bool(torch.backends.mkl.is_available())


def int8_product(input: Tensor, weight: Tensor) -> Tensor:
    """Returns input @ weight.T in int32."""
    return torch._int_mm(input, weight.T)
