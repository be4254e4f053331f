"""Linear layers that read bfloat16 weights, and attention over a paged cache."""

from functools import partial

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, Linear, PagedAttention, Problem
from omni_cpu import _native
from omni_cpu.recording import adjacent, launch


def kernels(isa: str, proven: bool) -> list[Kernel]:
    return [
        Kernel(
            name="cpu.linear",
            operator="linear",
            load=lambda: partial(linear, isa),
            limits=Limits(dtypes={torch.float32}, features={"bfloat16_weight"}),
            declines=_too_wide,
            proven=proven,
        ),
        Kernel(
            name="cpu.paged_attention",
            operator="paged_attention",
            load=lambda: partial(attend_paged, isa),
            limits=Limits(dtypes={torch.float32}, features={"window"}),
            declines=_odd_heads,
            proven=proven,
        ),
    ]


def _too_wide(problem: Problem) -> str | None:
    most = _native.MAX_LINEAR_INPUTS
    return f"it takes up to {most} input features" if problem.shape[1] > most else None


def _odd_heads(problem: Problem) -> str | None:
    size = problem.shape[2]
    return f"the head size is {size}; it needs a multiple of 16" if size % 16 else None


def linear(isa: str, call: Linear) -> Tensor:
    weight = call.weight if call.weight.is_contiguous() else call.weight.contiguous()
    shape, narrow = (call.input.shape[0], weight.shape[0]), weight.dtype is torch.bfloat16
    added = adjacent(call.bias), adjacent(call.residual)
    return launch(_native.linear, isa, shape, adjacent(call.input), weight, narrow, *added)


def attend_paged(isa: str, call: PagedAttention) -> Tensor:
    return launch(
        _native.attend_paged,
        isa,
        call.input.shape,
        *(adjacent(call.input), adjacent(call.key), adjacent(call.value)),
        *(call.key_cache, call.value_cache, call.blocks, call.sequences, call.positions),
        *(call.scale, call.window or 0),
    )
