"""Triton kernels that several backends share. Triton is imported when one is first chosen."""

from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from typing import Any

import torch

from omni_core.api import CacheLayout, Kernel, Limits, Problem

__all__ = ["kernels", "linear_kernels"]

_HALF_DTYPES = {torch.float16, torch.bfloat16}
_MAX_HEAD_DIM = 256
_MAX_NORM_WIDTH = 16384  # A row stays in registers.
_FUSED_WORK = {"rms_norm", "layer_norm", "stacked", "gate", "gelu", "gelu_tanh", "silu", "swiglu"}
_WEIGHT_ONLY_FORMATS = ("fp8", "grouped_fp8", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k")
_WEIGHT_ONLY_MULTIPLE = 32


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
            max_head_dim=_MAX_HEAD_DIM,
            head_dim_multiple=8,
            views=True,
            alignment=16,
        ),
        slower=_slower_without_intervals,
    )

    block_sparse_attention = Kernel(
        name="triton.block_sparse_attention",
        operator="block_sparse_attention",
        load=lambda: partial(
            _import_kernel("block_sparse", "block_sparse_attention"), stages=stages()
        ),
        limits=Limits(dtypes=_HALF_DTYPES, architectures=architectures),
        declines=lambda problem: _unsupported_head_size(problem.shape.head_dim),
    )

    experts = Kernel(
        name="triton.experts",
        operator="experts",
        load=lambda: partial(_import_kernel("experts", "experts"), stages=stages()),
        limits=Limits(dtypes=_HALF_DTYPES, architectures=architectures),
    )

    paged_attention = Kernel(
        name="triton.paged_attention",
        operator="paged_attention",
        load=lambda: partial(_import_kernel("paged_attention", "paged_attention"), stages=stages()),
        limits=Limits(
            dtypes=_HALF_DTYPES,
            features={"window", "softcap", "read_only"},
            architectures=architectures,
            cache_layout=CacheLayout(block_tokens=16, tokens_first=True),
        ),
        declines=lambda problem: _unsupported_head_size(problem.shape[2]),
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
        block_sparse_attention,
        paged_attention,
        experts,
        fused("rms_norm", "rms_norm", declines=_too_wide),
        fused("rope", "rope", *rope_features, declines=_too_wide),
        fused("pointwise", "swiglu"),
        fused("pointwise", "scaled_residual"),
        fused("group_norm", "group_norm_silu"),
    ]


def linear_kernels(
    architectures: Collection[str],
    fp8_architectures: Collection[str],
    stages: Callable[[], int],
    caps_registers: bool = False,
) -> list[Kernel]:
    """Returns the Triton kernels for quantized weights, best first.

    `fp8_architectures` are those whose matrix instructions take E4M3 as the OCP defines it. On the
    others, FP8 weights are widened exactly. `stages` is as for `kernels`. `caps_registers` says
    whether the compiler takes `maxnreg`, as only NVIDIA's does.
    """
    dtypes = _HALF_DTYPES | {torch.float32}

    def eight_bit(name: str, supported: Collection[str]) -> Kernel:
        features = {f"{name}_weight", *_FUSED_WORK}
        return Kernel(
            name=f"triton.{name}_linear",
            operator="linear",
            load=lambda: partial(
                _import_kernel("linear", "linear"), stages=stages(), caps_registers=caps_registers
            ),
            limits=Limits(dtypes=dtypes, features=features, architectures=supported),
            declines=partial(_lacks_format, {f"{name}_weight"}),
        )

    formats = {f"{name}_weight" for name in _WEIGHT_ONLY_FORMATS}
    weight_only = Kernel(
        name="triton.weight_only_linear",
        operator="linear",
        load=partial(_import_kernel, "weight_only", "linear"),
        limits=Limits(dtypes=dtypes, features=formats, architectures=architectures),
        declines=lambda problem: _lacks_format(formats, problem) or _has_short_run(problem),
    )
    return [eight_bit("int8", architectures), eight_bit("fp8", fp8_architectures), weight_only]


def _lacks_format(formats: Collection[str], problem: Problem) -> str | None:
    return "the weight is not quantized" if problem.features.isdisjoint(formats) else None


def _has_short_run(problem: Problem) -> str | None:
    inputs = problem.shape[1]
    if inputs % _WEIGHT_ONLY_MULTIPLE:
        return f"a row has {inputs}; it needs a multiple of {_WEIGHT_ONLY_MULTIPLE}"
    return None


def _import_kernel(module: str, name: str) -> Any:
    return getattr(import_module(f"{__name__}.{module}"), name)


def _slower_without_intervals(problem: Problem) -> str | None:
    if "intervals" in problem.features:
        return None
    return "the vendor's kernels are faster without spans or padding"


def _unsupported_head_size(size: int) -> str | None:
    if size > _MAX_HEAD_DIM:
        return f"the head size is {size}; it supports up to {_MAX_HEAD_DIM}"
    return None


def _too_wide(problem: Problem) -> str | None:
    width = problem.shape[-1]
    return f"a row has {width}; it supports {_MAX_NORM_WIDTH}" if width > _MAX_NORM_WIDTH else None
