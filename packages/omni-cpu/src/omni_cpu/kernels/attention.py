"""Attention over per-query key intervals."""

from functools import partial

import torch
from torch import Tensor

from omni_core.api import Attention, AttentionShape, Kernel, Limits, Problem
from omni_cpu import _native


def kernel(isa: str, proven: bool) -> Kernel:
    return Kernel(
        name="cpu.attention",
        operator="attention",
        load=lambda: partial(attend, isa),
        limits=Limits(
            dtypes={torch.float32},
            features={"intervals", "grouped_heads", "value_dim"},
            max_head_dim=_native.MAX_HEAD_DIM,
            strided=True,
        ),
        slower=_slower,
        proven=proven,
    )


def _slower(problem: Problem) -> str | None:
    shape: AttentionShape = problem.shape
    return None


def attend(isa: str, call: Attention) -> Tensor:
    output = call.query.new_empty(*call.query.shape[:3], call.value.shape[3])
    intervals = call.intervals
    _native.attend(
        isa,
        torch.get_num_threads(),
        output.numpy(),
        call.query.numpy(force=True),
        call.key.numpy(force=True),
        call.value.numpy(force=True),
        intervals.start.numpy() if intervals else None,
        intervals.stop.numpy() if intervals else None,
        call.scale,
    )
    return output
