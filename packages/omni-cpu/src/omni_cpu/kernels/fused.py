"""Computes RMSNorm, RoPE and SwiGLU, each in one pass over memory.

RMSNorm and RoPE also take bfloat16, which they widen first. That is still faster than the many
passes of torch's operations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, Problem, RmsNormalization, Rope, SwiGlu
from omni_cpu import _native
from omni_cpu.recording import dense_rows, launch


def kernels(isa: str, proven: bool) -> list[Kernel]:
    """Returns the records of the three kernels for one instruction set."""

    def kernel(
        function: Callable[[str, Any], Tensor], dtypes: set[torch.dtype], *features: str
    ) -> Kernel:
        return Kernel(
            name=f"cpu.{function.__name__}",
            operator=function.__name__,  # Each function below has the name of its operator.
            load=lambda: partial(function, isa),
            limits=Limits(dtypes=dtypes, features=features),
            declines=_mixed_with_float32,
            proven=proven,
        )

    rope_features = ("norm", "interleaved", "partial", "sample_tables", "mixed_dtypes")
    either = {torch.float32, torch.bfloat16}
    return [
        kernel(rms_norm, either),
        kernel(rope, either, *rope_features),
        kernel(swiglu, {torch.float32}),
    ]


def _mixed_with_float32(problem: Problem) -> str | None:
    if problem.dtype is torch.float32 and "mixed_dtypes" in problem.features:
        return "it takes mixed dtypes only with a bfloat16 input"
    return None


def rms_norm(isa: str, call: RmsNormalization) -> Tensor:
    """Normalizes each row by its root mean square."""
    x = _as_matrix(_float32(call.input))
    output = launch(_native.rms_norm, isa, x.shape, x, _float32(call.weight), call.epsilon)
    return _in_dtype(_shaped_like(output, call.input), call.input.dtype)


def rope(isa: str, call: Rope) -> Tensor:
    """Rotates each head by its token's angles, after an RMSNorm if the call has one."""
    x, cos, sin = _float32(call.input), _float32(call.cos), _float32(call.sin)
    if len(cos) != len(x):
        cos, sin = cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)
    options = cos.shape[2], call.interleaved, call.epsilon, _float32(call.weight)
    return _in_dtype(launch(_native.rope, isa, x.shape, x, cos, sin, *options), call.input.dtype)


def swiglu(isa: str, call: SwiGlu) -> Tensor:
    """Multiplies the input by the SiLU of its gate."""
    x = _as_matrix(call.input)
    return _shaped_like(launch(_native.swiglu, isa, x.shape, x, _as_matrix(call.gate)), call.input)


def _in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # A tape refuses `to`, even if it does nothing.


def _float32(x: Tensor | None) -> Any:
    return None if x is None else dense_rows(_in_dtype(x, torch.float32))


def _as_matrix(x: Tensor) -> Any:
    return dense_rows(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def _shaped_like(output: Tensor, x: Tensor) -> Tensor:
    return output if x.ndim == 2 else output.view(x.shape)
