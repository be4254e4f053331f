"""torch_npu's int8 product, after its quantization of each input row."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Int8Format, Kernel, Limits, Linear, Problem, QuantizedWeight

_MAX_WIDTH = 65535


def _load() -> Callable[[Linear], Tensor]:
    return partial(_multiply, import_module("torch_npu"))


def _multiply(npu: Any, call: Linear) -> Any:
    weight = call.weight
    assert isinstance(weight, QuantizedWeight)
    assert isinstance(weight.format, Int8Format)
    codes, row_scales = npu.npu_dynamic_quant(weight.format.rotate(call.input))
    output = npu.npu_quant_matmul(
        codes,
        weight.tensors["values"].t(),
        weight.tensors["scale"],
        pertoken_scale=row_scales,
        bias=None if call.bias is None else call.bias.float(),  # Both output dtypes take float32.
        output_dtype=call.input.dtype,
    )
    return output if call.residual is None else output + call.residual


def _declines(problem: Problem) -> str | None:
    rows, inputs, outputs = problem.shape
    if "int8_weight" not in problem.features:
        return "the weight is not quantized"
    if max(inputs, outputs) > _MAX_WIDTH:
        return f"it supports up to {_MAX_WIDTH} input and output features"
    return "it takes no empty input" if rows == 0 else None


KERNEL = Kernel(
    name="npu.int8_linear",
    operator="linear",
    load=_load,
    limits=Limits(dtypes={torch.float16, torch.bfloat16}, features={"int8_weight"}),
    declines=_declines,
)
