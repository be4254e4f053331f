"""oneDNN's int8 and FP8 products, through torch. Each input row is quantized with its own scale."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from omni_core.api import Int8Format, Kernel, Limits, Linear, OmniError, Problem, QuantizedWeight

_FP8_MULTIPLE = 16
_OLDEST_TORCH = "2.10"

_Product = Callable[[Tensor, QuantizedWeight], Tensor]


def _load(product: _Product) -> Callable[[Linear], Tensor]:
    if torch.__version__ < _OLDEST_TORCH:  # torch's own class compares them as versions.
        raise OmniError(f"it needs torch {_OLDEST_TORCH}, and this is {torch.__version__}")
    return partial(_linear, product)


def _scaled_rows(x: Tensor, largest_code: float) -> tuple[Tensor, Tensor]:
    """Returns the rows in float32, each scaled to that largest magnitude, and their scales."""
    peaks = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True).float()
    scales = peaks.clamp_(min=1e-30) / largest_code
    # A single row counts as contiguous whatever its stride, but torch's int8 product reads that.
    return (x / scales).flatten().view(x.shape), scales


def _int8_product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    assert isinstance(weight.format, Int8Format)
    scaled, scales = _scaled_rows(weight.format.rotate(x), 127)
    sums = torch._int_mm(scaled.round_().to(torch.int8), weight.tensors["values"].t())
    return (sums * scales).mul_(weight.tensors["scale"]).to(x.dtype)


def _fp8_product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    scaled, scales = _scaled_rows(x, 448)
    return torch._scaled_mm(
        scaled.to(torch.float8_e4m3fn),
        weight.tensors["values"].t(),
        scale_a=scales,
        scale_b=weight.tensors["scale"][None],
        out_dtype=x.dtype,
    )


def _linear(product: _Product, call: Linear) -> Tensor:
    assert isinstance(call.weight, QuantizedWeight)
    output = product(call.input, call.weight)
    for addend in (call.bias, call.residual):
        if addend is not None:
            output += addend
    return output


def _declines(feature: str, multiple: int, problem: Problem) -> str | None:
    if feature not in problem.features:
        return "the weight is not quantized"
    _, inputs, outputs = problem.shape
    if inputs % multiple or outputs % multiple:
        return f"it needs input and output features in multiples of {multiple}"
    return None


def _kernel(name: str, product: _Product, multiple: int = 1) -> Kernel:
    feature = f"{name}_weight"
    return Kernel(
        name=f"xpu.{name}_linear",
        operator="linear",
        load=partial(_load, product),
        limits=Limits(dtypes={torch.float16, torch.bfloat16, torch.float32}, features={feature}),
        declines=partial(_declines, feature, multiple),
    )


KERNELS = (_kernel("int8", _int8_product), _kernel("fp8", _fp8_product, _FP8_MULTIPLE))
