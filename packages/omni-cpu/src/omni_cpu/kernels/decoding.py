"""The kernels of a decode step: a linear layer that reads bfloat16 weights, and paged attention."""

from functools import partial

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, Linear, PagedAttention, Problem
from omni_cpu import _native
from omni_cpu.recording import dense_rows, launch

_FEW_ROWS = 32


def kernels(isa: str, proven: bool) -> list[Kernel]:
    """Returns the records of both kernels for one instruction set."""
    return [
        Kernel(
            name="cpu.linear",
            operator="linear",
            load=lambda: partial(linear, isa),
            limits=Limits(
                dtypes={torch.float32}, features={"bfloat16_weight"}, batch_invariant=True
            ),
            declines=_too_wide,
            slower=_many_float32_rows,
            proven=proven,
        ),
        Kernel(
            name="cpu.paged_attention",
            operator="paged_attention",
            load=lambda: partial(attend_paged, isa),
            limits=Limits(dtypes={torch.float32}, features={"window"}),
            declines=_unsupported_head_size,
            proven=proven,
        ),
    ]


def _too_wide(problem: Problem) -> str | None:
    in_features, limit = problem.shape[1], _native.MAX_LINEAR_INPUTS
    return f"it takes up to {limit} input features" if in_features > limit else None


def _many_float32_rows(problem: Problem) -> str | None:
    if problem.shape[0] > _FEW_ROWS and "bfloat16_weight" not in problem.features:
        return f"it is made for up to {_FEW_ROWS} rows"
    return None


def _unsupported_head_size(problem: Problem) -> str | None:
    head_dim = problem.shape[2]
    return f"the head size is {head_dim}; it needs a multiple of 16" if head_dim % 16 else None


def linear(isa: str, call: Linear) -> Tensor:
    """Multiplies a few rows by a weight matrix, and adds the bias and the residual."""
    assert isinstance(call.weight, Tensor)
    weight = call.weight if call.weight.is_contiguous() else call.weight.contiguous()
    return launch(
        _native.linear,
        isa,
        (call.input.shape[0], weight.shape[0]),
        dense_rows(call.input),
        weight,
        weight.dtype is torch.bfloat16,
        dense_rows(call.bias),
        dense_rows(call.residual),
    )


def attend_paged(isa: str, call: PagedAttention) -> Tensor:
    """Writes each token's key and value to the KV cache, and attends to its sequence."""
    return launch(
        _native.attend_paged,
        isa,
        call.input.shape,
        dense_rows(call.input),
        dense_rows(call.key),
        dense_rows(call.value),
        call.key_cache,
        call.value_cache,
        call.blocks,
        call.sequences,
        call.positions,
        call.scale,
        call.window or 0,
    )
