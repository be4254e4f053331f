"""Gives every tile's GroupNorms the statistics of the whole picture.

Exact tiling measures each layer's whole output, a band at a time. Tiles of a given size keep no
such output, so for them a survey runs a sample of small patches through the layers together, and
the tiles reuse what it measured.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from omni_core.api import GroupNorm
from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.chain import ChainStep, aligned
from omni_core.vae.sampling import representatives

Moments = tuple[Tensor, Tensor]
"""The mean and the variance of each group, or of each channel."""
Normalizer = Callable[[Tensor, GroupNorm], Tensor]

NORMALIZER: ContextVar[Normalizer | None] = ContextVar("normalizer", default=None)
"""While set, it computes each GroupNorm in place of a kernel."""

_MARGIN = 3  # Pixels of context around a patch, at each layer.


def channel_moments(x: Tensor) -> Moments:
    """Returns each channel's mean and variance, in float32 or better."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.is_cpu:  # There, `var_mean` takes thirty times as long.
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    variance, mean = torch.var_mean(x, dim=(0, 2, 3), correction=0)
    return mean, variance


def pooled(parts: Tensor, sizes: Sequence[int]) -> Moments:
    """Returns the moments of a whole from those of its parts, which are [parts, 2, channels]."""
    means, variances = parts.unbind(1)
    shares = means.new_tensor(sizes)[:, None] / sum(sizes)
    mean = (means * shares).sum(0)
    return mean, ((variances + (means - mean).square()) * shares).sum(0)


def group_moments(channels: Moments, groups: int) -> Moments:
    """Returns each group's moments, from those of its channels."""
    means, variances = (x.view(groups, -1) for x in channels)
    mean = means.mean(1)
    return mean, (variances + (means - mean[:, None]).square()).mean(1)


def margins_of(steps: Sequence[ChainStep]) -> list[int]:
    """Returns the context that a patch needs at each step's input, in pixels, and then a zero.

    The list ends with the last step that normalizes, since the survey stops there.
    """
    margins = [0]
    for step in dropwhile(lambda step: not step.normalizes, reversed(steps)):
        margins.insert(0, aligned(step, max(_MARGIN, math.ceil(margins[0] / step.zoom))))
    return margins


def survey(
    steps: Sequence[ChainStep], x: Tensor, side: int, count: int, is_pixels: bool, group: RankGroup
) -> list[Moments]:
    """Estimates the moments for each GroupNorm in order, from `count` patches of one picture.

    `side` is the side of a patch. `is_pixels` says that `x` has been through no layer yet.
    """
    margins = margins_of(steps)
    measured: list[Moments] = []
    if len(margins) == 1:  # No step normalizes.
        return measured
    corners, shares = representatives(x, side, count, is_pixels)
    if group.size > 1:  # All use the first rank's patches.
        corners, shares = group.all_gather_values((corners, shares))[0]
    if len(corners) < group.size:  # Too few to share, so each rank measures them all.
        group = RankGroup()
    margin = margins[0]
    shares = shares.to(x.device)
    x, inside = _patches(x, corners[group.rank :: group.size] - margin, side + 2 * margin)

    def normalize(x: Tensor, norm: GroupNorm) -> Tensor:
        centre = (..., slice(margin, -margin), slice(margin, -margin))
        measured.append(_weighted_moments(x[centre], norm.groups, shares, group))
        return normalized(x, norm, measured[-1]).mul_(inside)

    for step, next_margin in zip(steps, margins[1:], strict=False):
        with _normalizing(normalize):
            # Zeros beyond the picture's edge stand for the convolutions' padding.
            x = step.start()(x if step.normalizes else x * inside)
        inside = functional.interpolate(inside, x.shape[-2:])
        surplus = int(margin * step.zoom) - next_margin
        x, inside = _cropped(x, surplus), _cropped(inside, surplus)
        margin = next_margin
    return measured


@contextmanager
def using_moments(moments: Sequence[Moments]) -> Iterator[None]:
    """Has the GroupNorms inside the `with` block use these moments, in order."""
    remaining = iter(moments)
    if not moments:
        yield
        return
    with _normalizing(lambda x, norm: normalized(x, norm, next(remaining))):
        yield


def _cropped(x: Tensor, border: int) -> Tensor:
    return x[..., border : x.shape[-2] - border, border : x.shape[-1] - border]


def _patches(x: Tensor, corners: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Returns the patches as a batch, and which of their pixels lie inside the picture."""
    lines = corners.to(x.device)[:, :, None] + torch.arange(side, device=x.device)
    wanted = lines[:, 0, :, None], lines[:, 1, None, :]
    rows, columns = (
        line.clamp(0, size - 1) for line, size in zip(wanted, x.shape[2:], strict=True)
    )
    inside = (rows == wanted[0]) & (columns == wanted[1])
    return x[0].permute(1, 2, 0)[rows, columns].permute(0, 3, 1, 2), inside[:, None].to(x.dtype)


def _weighted_moments(x: Tensor, groups: int, shares: Tensor, group: RankGroup) -> Moments:
    """Returns each group's moments. `x` has this rank's patches, and `shares` every patch's."""
    x = x.float()
    means = x.mean((2, 3))
    variances = (x - means[..., None, None]).square().mean((2, 3))
    if group.size > 1:
        table = means.new_zeros(2, len(shares), means.shape[1])
        table[:, group.rank :: group.size] = torch.stack([means, variances])
        means, variances = group.sum(table)
    means, variances = (t.unflatten(1, (groups, -1)) for t in (means, variances))
    mean = (means.mean(2) * shares[:, None]).sum(0)
    spread = (variances + (means - mean[:, None]).square()).mean(2)
    return mean, (spread * shares[:, None]).sum(0)


def normalized(x: Tensor, norm: GroupNorm, moments: Moments) -> Tensor:
    """Applies a GroupNorm with the given moments, which are [groups] or [samples, groups]."""
    channels = x.shape[1]
    mean, variance = (t.repeat_interleave(channels // norm.groups, dim=-1) for t in moments)
    scale = (variance + norm.epsilon).rsqrt() * (1 if norm.weight is None else norm.weight)
    shift = (0 if norm.bias is None else norm.bias) - mean * scale
    shape = (-1, channels) + (1,) * (x.ndim - 2)
    factors = shift.view(shape), x, scale.view(shape)
    if x.dtype == scale.dtype or torch.is_grad_enabled():
        return torch.addcmul(*factors).to(x.dtype)
    return torch.addcmul(*factors, out=torch.empty_like(x))  # With no float32 copy.


@contextmanager
def _normalizing(normalizer: Normalizer) -> Iterator[None]:
    token = NORMALIZER.set(normalizer)
    try:
        with _StockGroupNorms():
            yield
    finally:
        NORMALIZER.reset(token)


class _StockGroupNorms(TorchFunctionMode):
    """Sends the GroupNorms that no fusion has replaced to the current normalizer."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.group_norm:
            func = _group_norm
        return func(*args, **(kwargs or {}))


def _group_norm(input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    normalizer = NORMALIZER.get()
    assert normalizer is not None
    return normalizer(input, GroupNorm(groups=num_groups, epsilon=eps, weight=weight, bias=bias))
