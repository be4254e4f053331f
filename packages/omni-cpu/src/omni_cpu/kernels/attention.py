"""Computes attention in which each query sees one interval of keys."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from omni_core.api import Attention, AttentionShape, Kernel, Limits, Problem
from omni_cpu import _native


def kernel(isa: str, proven: bool) -> Kernel:
    """Returns the record of the attention kernel for one instruction set."""
    return Kernel(
        name="cpu.attention",
        operator="attention",
        load=lambda: partial(attend, isa),
        limits=Limits(
            dtypes={torch.float32},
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
    return None


def attend(isa: str, call: Attention) -> Tensor:
    """Runs an attention call in the native library."""
    output = call.query.new_empty(*call.query.shape[:3], call.value.shape[3])
    intervals = call.intervals
    _native.attend(
        isa,
        torch.get_num_threads(),
        to_dlpack(output),
        to_dlpack(call.query),
        to_dlpack(call.key),
        to_dlpack(call.value),
        to_dlpack(intervals.start) if intervals else None,
        to_dlpack(intervals.stop) if intervals else None,
        call.scale,
    )
    return output
