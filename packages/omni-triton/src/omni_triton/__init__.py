"""Triton kernels that several backends share. Triton is imported when one is first chosen."""

from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from typing import Any

import torch

from omni_core.api import Kernel, Limits, Problem

__all__ = ["kernels"]

_HALF_DTYPES = {torch.float16, torch.bfloat16}
_MAX_NORM_WIDTH = 16384  # A row stays in registers.


def kernels(architectures: Collection[str], stages: Callable[[], int]) -> list[Kernel]:
    """Returns the Triton kernels for a backend's architectures.

    `stages` returns Triton's `num_stages`: how many blocks of keys and values fit in the device's
    shared memory.
    """
    attention = Kernel(
        name="triton.attention",
        operator="attention",
        load=lambda: partial(_import_kernel("attention", "attention"), stages=stages()),
        limits=Limits(
            dtypes=_HALF_DTYPES,
            features={"intervals", "grouped_heads"},
            architectures=architectures,
            max_head_dim=256,
            head_dim_multiple=8,
            views=True,
            alignment=16,
        ),
        slower=_slower_without_intervals,
    )

    def fused(module: str, operator: str, *features: str, **rules: Any) -> Kernel:
        limits = Limits(
            dtypes=_HALF_DTYPES | {torch.float32},
            features={"mixed_dtypes", *features},
            architectures=architectures,
        )
        load = partial(_import_kernel, module, operator)
        return Kernel(
            name=f"triton.{operator}", operator=operator, load=load, limits=limits, **rules
        )

    rope_features = ("norm", "interleaved", "partial", "sample_tables")
    return [
        attention,
        fused("rms_norm", "rms_norm", declines=_too_wide),
        fused("rope", "rope", *rope_features, declines=_too_wide),
        fused("pointwise", "swiglu"),
        fused("pointwise", "scaled_residual"),
        fused("group_norm", "group_norm_silu"),
    ]


def _import_kernel(module: str, name: str) -> Any:
    return getattr(import_module(f"{__name__}.{module}"), name)


def _slower_without_intervals(problem: Problem) -> str | None:
    if "intervals" in problem.features:
        return None
    return "the vendor's kernels are faster without spans or padding"


def _too_wide(problem: Problem) -> str | None:
    width = problem.shape[-1]
    return f"a row has {width}; it supports {_MAX_NORM_WIDTH}" if width > _MAX_NORM_WIDTH else None
