"""Computes RMSNorm, RoPE and SwiGLU, each in one pass over memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, RmsNormalization, Rope, SwiGlu
from omni_cpu import _native
from omni_cpu.recording import dense_rows, launch


def kernels(isa: str, proven: bool) -> list[Kernel]:
    """Returns the records of the three kernels for one instruction set."""

    def kernel(function: Callable[[str, Any], Tensor], *features: str) -> Kernel:
        return Kernel(
            name=f"cpu.{function.__name__}",
            operator=function.__name__,  # Each function below has the name of its operator.
            load=lambda: partial(function, isa),
            limits=Limits(dtypes={torch.float32}, features=features),
            proven=proven,
        )

    rope_features = ("norm", "interleaved", "partial", "sample_tables")
    return [kernel(rms_norm), kernel(rope, *rope_features), kernel(swiglu)]


def rms_norm(isa: str, call: RmsNormalization) -> Tensor:
    """Normalizes each row by its root mean square."""
    x = _as_matrix(call.input)
    output = launch(_native.rms_norm, isa, x.shape, x, dense_rows(call.weight), call.epsilon)
    return _shaped_like(output, call.input)


def rope(isa: str, call: Rope) -> Tensor:
    """Rotates each head by its token's angles, after an RMSNorm if the call has one."""
    x, cos, sin = dense_rows(call.input), dense_rows(call.cos), dense_rows(call.sin)
    if len(cos) != len(x):
        cos, sin = cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)
    options = cos.shape[2], call.interleaved, call.epsilon, dense_rows(call.weight)
    return launch(_native.rope, isa, x.shape, x, cos, sin, *options)


def swiglu(isa: str, call: SwiGlu) -> Tensor:
    """Multiplies the input by the SiLU of its gate."""
    x = _as_matrix(call.input)
    return _shaped_like(launch(_native.swiglu, isa, x.shape, x, _as_matrix(call.gate)), call.input)


def _as_matrix(x: Tensor) -> Any:
    return dense_rows(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def _shaped_like(output: Tensor, x: Tensor) -> Tensor:
    return output if x.ndim == 2 else output.view(x.shape)
