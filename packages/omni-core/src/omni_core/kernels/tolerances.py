"""Says how far a kernel's output may be from the reference's."""

import torch
from torch import Tensor

from omni_core.api import Linear, QuantizedWeight

_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_WIDE_TOLERANCE = 1e-4
# A VAE's rounding adds up over dozens of layers, and its float32 convolutions may run in TF32.
_VAE_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2}
_WIDE_VAE_TOLERANCE = 3e-3


def tolerance(dtype: torch.dtype, operator: str | None = None) -> float:
    """Returns the relative L2 error that rounding explains, which is larger for a whole VAE."""
    if operator in ("vae_decode", "vae_encode"):
        return _VAE_TOLERANCES.get(dtype, _WIDE_VAE_TOLERANCE)
    return _TOLERANCES.get(dtype, _WIDE_TOLERANCE)


def input_rounding(call: object) -> float:
    """Returns the relative error that a kernel may add by quantizing this call's input."""
    if not isinstance(call, Linear):
        return 0.0
    weights = [layer.weight for layer in call.projections]
    formats = [weight.format for weight in weights if isinstance(weight, QuantizedWeight)]
    error = max((weight_format.product_tolerance for weight_format in formats), default=0.0)
    return 2 * error if call.activation else error  # An activation can magnify it.


def difference(
    output: Tensor, expected: Tensor, operator: str | None = None, allowance: float = 0.0
) -> str | None:
    """Returns how an output differs from the reference's by more than rounding, if it does."""
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return (
            f"gave {output.dtype} {list(output.shape)} for {expected.dtype} {list(expected.shape)}"
        )
    wide = torch.promote_types(expected.dtype, torch.float32)
    gap = torch.linalg.vector_norm((output - expected).detach(), dtype=wide)
    size = torch.linalg.vector_norm(expected.detach(), dtype=wide)
    error = float(gap / size.clamp(min=1e-30))
    if error <= tolerance(expected.dtype, operator) + allowance:
        return None
    return f"differed from the reference (relative error {error:.1e})"
