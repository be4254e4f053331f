"""RMSNorm, RoPE and SwiGLU, each in one pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, RmsNormalization, Rope, SwiGlu
from omni_cpu import _native
from omni_cpu.recording import adjacent, launch


def kernels(isa: str, proven: bool) -> list[Kernel]:
    def kernel(function: Callable[[str, Any], Tensor], *features: str) -> Kernel:
        return Kernel(
            name=f"cpu.{function.__name__}",
            operator=function.__name__,
            load=lambda: partial(function, isa),
            limits=Limits(dtypes={torch.float32}, features=features),
            proven=proven,
        )

    rotary = ("norm", "interleaved", "partial", "sample_tables")
    return [kernel(rms_norm), kernel(rope, *rotary), kernel(swiglu)]


def rms_norm(isa: str, call: RmsNormalization) -> Tensor:
    x = _rows(call.input)
    output = launch(_native.rms_norm, isa, x.shape, x, adjacent(call.weight), call.epsilon)
    return _like(output, call.input)


def rope(isa: str, call: Rope) -> Tensor:
    x, cos, sin = adjacent(call.input), adjacent(call.cos), adjacent(call.sin)
    if len(cos) != len(x):
        cos, sin = cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)
    options = cos.shape[2], call.interleaved, call.epsilon, adjacent(call.weight)
    return launch(_native.rope, isa, x.shape, x, cos, sin, *options)


def swiglu(isa: str, call: SwiGlu) -> Tensor:
    x = _rows(call.input)
    return _like(launch(_native.swiglu, isa, x.shape, x, _rows(call.gate)), call.input)


def _rows(x: Tensor) -> Any:
    return adjacent(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def _like(output: Tensor, x: Tensor) -> Tensor:
    return output if x.ndim == 2 else output.view(x.shape)
