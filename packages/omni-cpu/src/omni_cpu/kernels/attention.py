"""Computes attention in which each query sees one interval of keys."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from omni_core.api import Attention, AttentionShape, Kernel, Limits, Problem
from omni_cpu import _native, torch_products

_SMALLEST_SCALE = 1e-30  # Scores of bfloat16 are scaled after their mask, so it must be positive.


def kernel(isa: str, proven: bool) -> Kernel:
    """Returns the record of the attention kernel for one instruction set."""
    return Kernel(
        name="cpu.attention",
        operator="attention",
        load=lambda: partial(attend, isa),
        limits=Limits(
            dtypes={torch.float32, torch.bfloat16},
            features={"intervals", "grouped_heads", "value_dim"},
            max_head_dim=_native.MAX_HEAD_DIM,
            views=True,
        ),
        slower=_slower,
        proven=proven,
    )


def _slower(problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    if shape.queries < 16:  # Queries fill the vector lanes.
        return "torch is faster for fewer than 16 queries"
    if shape.head_dim > 256 and shape.batch * shape.heads * shape.queries < 128:
        return "torch is faster for a few queries on one wide head"
    if problem.dtype is torch.bfloat16 and torch_products.has_amx():
        return "torch is faster in bfloat16 on a processor with AMX"
    return None


def attend(isa: str, call: Attention) -> Tensor:
    """Runs an attention call in the native library."""
    tensors = (call.query, call.key, call.value)
    return in_native_dtype(isa, tensors, call.scale, partial(_attend, isa, call))


def in_native_dtype(
    isa: str,
    tensors: Sequence[Tensor],
    scale: float,
    run: Callable[[Sequence[Tensor], bool], Tensor],
) -> Tensor:
    """Calls `run` with queries, keys and values as floats, and whether those are bfloat16 pairs.

    bfloat16 stays in pairs if the processor can multiply them, and is otherwise widened.
    """
    if tensors[0].dtype is torch.float32:
        return run(tensors, False)
    multiplies_bfloat16 = isa == "avx512" and _native.ATTENDS_BFLOAT16
    if multiplies_bfloat16 and scale >= _SMALLEST_SCALE and all(map(_is_in_pairs, tensors)):
        return run([x.view(torch.float32) for x in tensors], True).view(torch.bfloat16)
    return run([x.float() for x in tensors], False).bfloat16()


def _is_in_pairs(x: Tensor) -> bool:
    """Returns whether each two neighbours of the last dimension lie in one aligned float32."""
    counts = (x.shape[3], x.storage_offset(), x.data_ptr() // 2, *x.stride()[:3])
    return x.stride(3) == 1 and all(count % 2 == 0 for count in counts)


def _attend(isa: str, call: Attention, tensors: Sequence[Tensor], bfloat16_pairs: bool) -> Tensor:
    query, key, value = tensors
    output = query.new_empty(*query.shape[:3], value.shape[3])
    intervals = call.intervals
    _native.attend(
        isa,
        torch.get_num_threads(),
        to_dlpack(output),
        to_dlpack(query),
        to_dlpack(key),
        to_dlpack(value),
        to_dlpack(intervals.start) if intervals else None,
        to_dlpack(intervals.stop) if intervals else None,
        call.scale,
        bfloat16_pairs,
    )
    return output
