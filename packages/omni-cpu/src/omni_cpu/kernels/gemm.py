"""Linear layers of any number of rows, with their norm, activation, gate and residual fused.

The kernels read weights where and as they are stored, so nothing is repacked and no copy is kept.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from omni_core.api import (
    Fp8Format,
    Int8Format,
    Kernel,
    Limits,
    Linear,
    Nvfp4Format,
    Problem,
    Projection,
    QuantizedWeight,
)
from omni_cpu import _native, torch_products
from omni_cpu.instruction_sets import integer_instruction_set
from omni_cpu.recording import dense_rows, is_recording, launch

_DTYPES = {torch.float32, torch.bfloat16}
_FUSED = {"rms_norm", "layer_norm", "stacked", "gelu", "gelu_tanh", "silu", "swiglu", "gate"}
_EXPANDED_FORMATS = {"fp8_weight", "grouped_fp8_weight", "nvfp4_weight"}
_FEW_ROWS = 32
_FEW_ROWS_REASON = f"cpu.linear is faster for up to {_FEW_ROWS} rows"
_FEW_BFLOAT16_ROWS = 6
_AMX_ROWS = 32  # From here on, AMX's speed is worth two more passes over memory.


def kernels(isa: str, proven: bool) -> list[Kernel]:
    """Returns the records of the three kernels for one instruction set."""
    build = integer_instruction_set(isa)
    has_amx = build == "avx512_vnni" and torch_products.has_amx()
    return [
        Kernel(
            name="cpu.int8_gemm",
            operator="linear",
            load=lambda: partial(int8_gemm, build, has_amx),
            limits=Limits(dtypes=_DTYPES, features={"int8_weight", *_FUSED}, batch_invariant=True),
            declines=_declines_int8,
            proven=proven,
        ),
        Kernel(
            name="cpu.gemm",
            operator="linear",
            load=lambda: partial(gemm, build),
            limits=Limits(
                dtypes=_DTYPES, features={"bfloat16_weight", *_EXPANDED_FORMATS, *_FUSED}
            ),
            declines=_declines_shape,
            slower=partial(_gemm_is_slower, isa),
            proven=proven,
        ),
        Kernel(
            name="cpu.torch_gemm",
            operator="linear",
            load=lambda: partial(torch_gemm, build),
            limits=Limits(dtypes=_DTYPES, features=_FUSED),
            declines=_declines_shape,
            slower=_torch_gemm_is_slower,
            proven=proven,
        ),
    ]


def _declines_int8(problem: Problem) -> str | None:
    if "int8_weight" not in problem.features:
        return "it takes only int8 weights"
    return _declines_shape(problem)


def _declines_shape(problem: Problem) -> str | None:
    if 0 in problem.shape:
        return "the input or the output is empty"
    if problem.shape[1] > _native.MAX_GEMM_INPUTS:
        return f"it takes up to {_native.MAX_GEMM_INPUTS} input features"
    return None


def _gemm_is_slower(isa: str, problem: Problem) -> str | None:
    if problem.features & _EXPANDED_FORMATS:
        return None
    if problem.dtype is torch.bfloat16:
        if problem.shape[0] > _FEW_BFLOAT16_ROWS and torch_products.has_bfloat16():
            return "torch's product is faster on a processor that multiplies bfloat16"
    elif problem.shape[0] <= _FEW_ROWS:
        return _FEW_ROWS_REASON
    elif torch_products.is_mkl_on_intel() and "bfloat16_weight" not in problem.features:
        return "torch's product is MKL's, which is faster on Intel's processors"
    return "torch's product is faster than the portable one" if isa == "portable" else None


def _torch_gemm_is_slower(problem: Problem) -> str | None:
    if problem.dtype is torch.float32 and problem.shape[0] <= _FEW_ROWS:
        return _FEW_ROWS_REASON
    return None if problem.features else "there is no work to fuse around torch's product"


def gemm(build: str, call: Linear) -> Tensor:
    """Runs a call in the native library, or records it."""
    arguments = [*_prologue(call), *_storage(call), *_epilogue(call)]
    for layer in call.projections:
        arguments += _layer(layer)
    shape = (call.input.shape[0], call.output_features)
    if call.input.dtype is torch.float32:
        return launch(_native.gemm, build, shape, *arguments)
    output = call.input.new_empty(shape)
    _native.gemm(build, torch.get_num_threads(), None, *_capsules(output, *arguments))
    return output


def int8_gemm(build: str, has_amx: bool, call: Linear) -> Tensor:
    """Runs an int8 call. Its sums are exact, so both ways of getting them give the same bits."""
    rows, inputs = call.input.shape
    # torch's product misreads the strides of a weight that has one input.
    if not has_amx or rows < _AMX_ROWS or inputs == 1 or is_recording():
        return gemm(build, call)
    threads = torch.get_num_threads()
    quantized = call.input.new_empty(call.input.shape, dtype=torch.int8)
    row_scales = call.input.new_empty(rows, dtype=torch.float32)
    _native.quantize_input(build, threads, *_capsules(quantized, row_scales, *_prologue(call)))
    layers = []
    for values, *others in map(_layer, call.projections):
        layers += [torch_products.int8_product(quantized, values), *others]
    output = call.input.new_empty(rows, call.output_features)
    _native.finish_sums(build, threads, *_capsules(output, row_scales, *_epilogue(call), *layers))
    return output


def torch_gemm(build: str, call: Linear) -> Tensor:
    """Leaves the product to torch, and makes one pass before it and one after it for the rest."""
    threads, x = torch.get_num_threads(), call.input
    if call.norm is not None:
        x = x.new_empty(x.shape)
        _native.normalize_input(build, threads, *_capsules(x, *_prologue(call)))
    layers = []
    with torch.autocast("cpu", enabled=False):
        for weight, *others in map(_layer, call.projections):
            layers += [functional.linear(x, weight), *others]
    output = x.new_empty(len(x), call.output_features)
    _native.finish_sums(build, threads, *_capsules(output, None, *_epilogue(call), *layers))
    return output


def _prologue(call: Linear) -> tuple[Any, ...]:
    """Returns the input, the norm's kind, epsilon, scale and shift, and the rotation."""
    x, norm = dense_rows(call.input), call.norm
    weight_format = call.weight.format if isinstance(call.weight, QuantizedWeight) else None
    rotation = weight_format.rotation if isinstance(weight_format, Int8Format) else 1
    if norm is None:
        return x, "none", 0.0, None, None, rotation
    kind = "layer" if norm.centered else "rms"
    return x, kind, norm.epsilon, dense_rows(norm.scale), dense_rows(norm.shift), rotation


def _storage(call: Linear) -> tuple[str, int]:
    """Returns how the weights are stored, and the size of an FP8 group."""
    if isinstance(call.weight, Tensor):
        return "bfloat16" if call.weight.dtype is torch.bfloat16 else "float32", 0
    weight_format = call.weight.format
    if isinstance(weight_format, Fp8Format) and weight_format.group is not None:
        return "grouped_fp8", min(weight_format.group, call.weight.shape[1])
    if isinstance(weight_format, Nvfp4Format) and weight_format.divides:
        return "nvfp4_divided", 0
    return weight_format.name, 0


def _epilogue(call: Linear) -> tuple[Any, ...]:
    return call.activation or "none", dense_rows(call.gate), dense_rows(call.residual)


def _layer(layer: Projection) -> tuple[Any, ...]:
    """Returns a layer's weights, the scales of its rows and of its groups, and its bias."""
    weight, bias = layer.weight, dense_rows(layer.bias)
    if isinstance(weight, Tensor):
        return weight.contiguous(), None, None, bias
    tensors, scale = weight.tensors, weight.tensors["scale"]
    if isinstance(weight.format, Int8Format):
        return tensors["values"], scale, None, bias
    if isinstance(weight.format, Nvfp4Format):
        return tensors["codes"], scale, tensors["group_scale"].view(torch.uint8), bias
    values = tensors["values"].view(torch.uint8)
    return (values, scale, None, bias) if scale.ndim == 1 else (values, None, scale, bias)


def _capsules(*arguments: Any) -> list[Any]:
    return [to_dlpack(x) if isinstance(x, Tensor) else x for x in arguments]
