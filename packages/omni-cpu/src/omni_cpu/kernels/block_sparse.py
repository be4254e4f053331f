"""Computes attention in which each block of queries sees only some blocks of keys."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from omni_core.api import BlockSparseAttention, Kernel, Limits, Problem
from omni_cpu import _native
from omni_cpu.kernels.attention import in_native_dtype


def kernel(isa: str, proven: bool) -> Kernel:
    """Returns the record of the block-sparse attention kernel for one instruction set."""
    return Kernel(
        name="cpu.block_sparse_attention",
        operator="block_sparse_attention",
        load=lambda: partial(attend_blocks, isa),
        limits=Limits(dtypes={torch.float32, torch.bfloat16}),
        declines=_unsupported_head_size,
        proven=proven,
    )


def _unsupported_head_size(problem: Problem) -> str | None:
    size = problem.shape.head_dim
    if size > _native.MAX_HEAD_DIM:
        return f"the head size is {size}; it supports up to {_native.MAX_HEAD_DIM}"
    return None


def attend_blocks(isa: str, call: BlockSparseAttention) -> Tensor:
    """Runs a block-sparse attention call in the native library."""
    tensors = (call.input, call.key, call.value)
    return in_native_dtype(isa, tensors, call.scale, partial(_attend_blocks, isa, call))


def _attend_blocks(
    isa: str, call: BlockSparseAttention, tensors: Sequence[Tensor], bfloat16_pairs: bool
) -> Tensor:
    query, key, value = tensors
    output = query.new_empty(query.shape)
    has_choices = call.global_blocks < len(call.block_lengths)
    _native.attend_blocks(
        isa,
        torch.get_num_threads(),
        to_dlpack(output),
        to_dlpack(query),
        to_dlpack(key),
        to_dlpack(value),
        to_dlpack(call.block_lengths),
        call.global_blocks,
        to_dlpack(call.chosen) if has_choices else None,
        call.scale,
        bfloat16_pairs,
    )
    return output
