"""Checks an attention call, and reduces its masks to what kernels understand."""

import math
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

import torch
from torch import Tensor

from omni_core.api import Attention, AttentionShape, InputError, Kernel, KeyIntervals, Problem
from omni_core.kernels import reference
from omni_core.kernels.intervals import (
    Spans,
    check_spans,
    kept_first,
    key_intervals,
    without_padding,
)
from omni_core.kernels.layout import laid_out
from omni_core.kernels.limits import autocast_dtype, general_problem, tensor_features
from omni_core.kernels.padding import PaddingOrigin, padding_on_host
from omni_core.kernels.selection import Choice, Selector


@dataclass
class AttentionRequest:
    """An AttentionRequest is a checked call, as its caller made it.

    It does no work on its tensors until a kernel has been chosen.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    causal: bool = False
    spans: Spans | None = None
    padding: Tensor | None = None
    mask: Tensor | None = None
    scale: float | None = None
    padding_origin: PaddingOrigin | None = None

    def __post_init__(self) -> None:
        self.shape = shape = _check_tensors(self.query, self.key, self.value)
        query = self.query
        self._autocast = not query.is_meta and torch.is_autocast_enabled(query.device.type)
        self.dtype = autocast_dtype(query) if self._autocast else query.dtype
        if self.scale is not None and not (
            isinstance(self.scale, Real) and math.isfinite(self.scale)
        ):
            raise InputError(f"`scale` must be a finite number, not {self.scale!r}.")
        if isinstance(self.causal, Tensor) or self.causal not in (True, False):
            raise InputError(f"`causal` must be True or False, not a {_describe(self.causal)}.")
        if self.padding is not None:
            _check_padding(self.padding, shape)
            self.padding = self.padding.to(self.key.device)
        if self.mask is not None:
            _check_mask(self.mask, shape)
        if self.spans is not None:
            self.spans = check_spans(self.spans, shape)
            self.causal = True
            self.mask = None
        if shape.queries == 1:  # A lone query is at the last position, so it sees every key.
            self.causal = False
            self.spans = None
        mask = self.mask
        if mask is not None and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1):
            # Every head and query has the same mask, so it is only padding.
            keep = mask[:, 0, 0].to(self.key.device).expand(shape.batch, shape.keys)
            self.padding = keep if self.padding is None else keep & self.padding
            self.mask = None

    @property
    def _plainly_causal(self) -> bool:
        """Whether a kernel's own causal flag says all that the intervals would."""
        if not self.causal:
            return False
        padded = self.padding is not None and self.mask is None
        return not padded and not any(self.spans or ())

    def run(
        self, selector: Selector, kernel: str | None, problem: Problem | None = None
    ) -> tuple[Tensor, Choice]:
        """Runs the call on the kernel of that name, or else on the best one.

        A caller that has the call's `problem` already can pass it.
        """
        problem = problem or self.problem()
        if not self._autocast:
            return selector.run(problem, kernel, self.prepare)
        with torch.autocast(problem.device_type, enabled=False):
            return selector.run(problem, kernel, self.prepare)

    def problem(self) -> Problem:
        """Returns what selection needs to know about the call."""
        general = general_problem("attention", self.query, self.key, self.value)
        features = general.features
        if self._autocast:  # `prepare` casts, as torch's attention would.
            features -= {"autocast", "mixed_dtypes"}
        if self.mask is not None:
            features |= {"bool_mask" if self.mask.dtype == torch.bool else "additive_mask"}
            features |= tensor_features(self.mask.dtype, (self.mask,))
        if self._plainly_causal:
            features |= {"causal"}
        elif self.causal or (self.padding is not None and self.mask is None):
            features |= {"intervals"}
        return _problem(general.device_type, self.dtype, features, self.shape)

    def usable_mask(self) -> Tensor | None:
        """Returns the mask on the keys' device, in a dtype that torch's attention takes."""
        if self.mask is None:
            return None
        mask = self.mask.to(self.key.device)
        if mask.dtype in (torch.bool, self.dtype):
            return mask
        if mask.is_cpu and not self._autocast:  # Only there does SDPA also take float32.
            return mask.to(torch.promote_types(self.dtype, torch.float32))
        return mask.to(self.dtype)

    def prepare(self, kernel: Kernel) -> Attention:
        """Builds the call in the form and layout that this kernel declares."""
        query, key, value = self.query, self.key, self.value
        if self._autocast:
            query, key, value = (x.to(self.dtype) for x in (query, key, value))
        mask = self.usable_mask()
        keep = self.padding
        in_segments = kernel.limits.segments
        intervals = self._intervals(in_segments) if self.causal or keep is not None else None
        if mask is not None:
            if keep is not None:
                mask = reference.restrict(mask, keep[:, None, None])
            seen_by_any_query = reference.visible(mask).any(2).any(1)
            key, value = _zero_padding(key, value, seen_by_any_query)
        elif keep is not None and intervals is not None:
            if in_segments:
                host_keep = padding_on_host(keep, self.padding_origin)
                intervals = without_padding(intervals, host_keep)
                # No segment reaches padding on the right, so only other padding must move.
                if (host_keep[:, 1:] > host_keep[:, :-1]).any():
                    key, value = kept_first(key, value, keep)
            else:
                intervals = without_padding(intervals, keep)
                key, value = kept_first(*_zero_padding(key, value, keep), keep)
        scale = self.shape.head_dim**-0.5 if self.scale is None else float(self.scale)
        if scale <= 0:  # Kernels that mask before they scale, as torch's does, would give NaN.
            query, scale = query * scale, 1.0
        return Attention(
            query=laid_out(query, kernel.limits),
            key=laid_out(key, kernel.limits),
            value=laid_out(value, kernel.limits),
            scale=scale,
            intervals=intervals,
            causal=self._plainly_causal,
            mask=mask,
        )

    def _intervals(self, in_segments: bool) -> KeyIntervals | None:
        """Returns the keys that each query sees, before padding, unless the kernel needs none."""
        flag_suffices = (
            in_segments and self._plainly_causal and self.shape.queries <= self.shape.keys
        )
        padding_needs_them = self.padding is not None and self.mask is None
        if not padding_needs_them and (not self.causal or flag_suffices):
            return None
        device = torch.device("cpu") if in_segments else self.key.device  # The host cuts segments.
        return key_intervals(self.shape, self.causal, self.spans, device)


@lru_cache(maxsize=4096)
def _problem(
    device_type: str, dtype: torch.dtype, features: frozenset[str], shape: AttentionShape
) -> Problem:
    """Adds the features that follow from the sizes. A step asks for the same few many times."""
    if shape.heads != shape.key_heads:
        features |= {"grouped_heads"}
    if shape.head_dim != shape.value_dim:
        features |= {"value_dim"}
    return Problem("attention", device_type, dtype, features, shape)


def _zero_padding(key: Tensor, value: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Zeroes padded slots. They may hold anything, and a weight of zero does not cancel a NaN."""
    padded = ~keep[:, :, None, None]
    return key.masked_fill(padded, 0.0), value.masked_fill(padded, 0.0)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> AttentionShape:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 4 or not tensor.is_floating_point():
            raise InputError(
                f"`{name}` must be a floating-point tensor of [batch, sequence, heads, dim], "
                f"not {_describe(tensor)}."
            )
    (batch, queries, heads, dim), (key_batch, keys, key_heads, key_dim) = q.shape, k.shape
    value_batch, values, value_heads, value_dim = v.shape
    if not (
        batch == key_batch == value_batch
        and keys == values
        and key_heads == value_heads
        and dim == key_dim
    ):
        raise InputError(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not match. All are "
            "[batch, sequence, heads, dim]; q and k share dim, and k and v sequence and heads."
        )
    if key_heads == 0 or heads % key_heads:
        raise InputError(
            f"{heads} query heads are not a multiple of {key_heads} key heads. "
            "Tensors are [batch, sequence, heads, dim]."
        )
    same_dtype = q.dtype == k.dtype == v.dtype
    if not q.device == k.device == v.device or not (
        same_dtype or torch.is_autocast_enabled(q.device.type)
    ):
        described = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        raise InputError(f"q, k and v need one dtype and device, not {described}.")
    return AttentionShape(batch, queries, keys, heads, key_heads, dim, value_dim)


def _check_padding(padding: Tensor, shape: AttentionShape) -> None:
    wanted = (shape.batch, shape.keys)
    if not isinstance(padding, Tensor) or padding.dtype != torch.bool or padding.shape != wanted:
        raise InputError(
            f"`key_padding` must be a boolean tensor of {list(wanted)} in which True keeps, not "
            f"{_describe(padding)}. Call .bool() on a tokenizer's attention mask."
        )


def _check_mask(mask: Tensor, shape: AttentionShape) -> None:
    wanted = (shape.batch, shape.heads, shape.queries, shape.keys)
    if not (
        isinstance(mask, Tensor)
        and (mask.dtype == torch.bool or mask.is_floating_point())
        and mask.dim() == 4
        and not any(
            size != 1 and size != full for size, full in zip(mask.shape, wanted, strict=True)
        )
    ):
        raise InputError(
            f"`mask` must be a 4-D tensor that broadcasts to {list(wanted)}, boolean (True keeps) "
            f"or floating-point (added to the scores), not {_describe(mask)}."
        )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return type(value).__name__
