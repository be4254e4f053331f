"""Picks a few patches of a picture, with weights, whose statistics stand for all of it.

A random sample does not do: in Stable Diffusion's decoder, one spot can hold half of the variance.
"""

import heapq
import math

import torch
from torch import Tensor
from torch.nn import functional

_SWEEPS = 3
_EDGE = 0.25  # How unlike the others a cell at the picture's edge counts as.


@torch.no_grad()
def representatives(x: Tensor, side: int, count: int, raw: bool) -> tuple[Tensor, Tensor]:
    """The patches' top left corners [count, 2], and their shares of the picture, on the host.
    `raw` says that no layer has yet mixed its pixels."""
    height, width = x.shape[-2:]
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    tops = (torch.arange(rows, device="cpu") * height // rows).clamp(max=height - side)
    lefts = (torch.arange(columns, device="cpu") * width // columns).clamp(max=width - side)
    bands = [_describe(x[0, :, top : top + side], columns) for top in tops.tolist()]
    features = torch.cat(bands).cpu().nan_to_num_()
    with torch.autocast("cpu", enabled=False):
        if raw:
            features = _with_surroundings(features, rows, columns)
        order = _loudness(features, rows, columns).argsort(descending=True, stable=True)
        alone, rest = order.tensor_split([min(count // 3, len(order) - 1)])
        groups = [*alone[:, None], *_cluster(features, rest, count - len(alone))]
        shares = features.new_tensor([len(group) / len(features) for group in groups])
        chosen = _balance(features, groups, shares)
    return torch.stack([tops[chosen // columns], lefts[chosen % columns]], dim=1), shares


def _describe(band: Tensor, columns: int) -> Tensor:
    """A row for each cell: its channels' means, then their deviations."""
    band = band.float()
    mean, square = (functional.adaptive_avg_pool2d(t, (1, columns))[:, 0] for t in (band, band**2))
    return torch.cat([mean, (square - mean**2).clamp(min=0).sqrt()]).T


def _with_surroundings(features: Tensor, rows: int, columns: int) -> Tensor:
    """On a flat background, only these mark a cell at an edge, or beside the subject."""
    mean, deviation = features.T.unflatten(1, (rows, columns)).chunk(2)
    mean = mean - mean.flatten(1).median(dim=1).values[:, None, None]
    edges = mean.new_zeros(4, rows, columns)
    edges[0, 0] = edges[1, -1] = edges[2, :, 0] = edges[3, :, -1] = _EDGE
    around = functional.avg_pool2d(torch.cat([mean, deviation]), 3, 1, 1).chunk(2)
    return torch.cat([mean, around[0], edges, deviation, around[1], 0 * edges]).flatten(1).T.clone()


def _loudness(features: Tensor, rows: int, columns: int) -> Tensor:
    """Spots grow from the largest activations, and spread to the cells around them."""
    size = features.norm(dim=1).view(1, rows, columns)
    excess = (size - size.median()).clamp(min=0)
    return torch.flatten(excess + functional.avg_pool2d(excess, 3, 1, 1, divisor_override=4))


def _cluster(features: Tensor, cells: Tensor, count: int) -> list[Tensor]:
    """Keeps splitting the most scattered group along its main axis."""

    def entry(group: Tensor) -> tuple[float, int, Tensor]:
        own = features[group]
        return -float(own.sub_(own.mean(0)).norm()), int(group[0]), group

    heap = [entry(cells)]
    while len(heap) < count and heap[0][0] < 0:
        _, first, group = heapq.heappop(heap)
        own = features[group]
        axis = own[own.sub_(own.mean(0)).norm(dim=1).argmax()]
        for _ in range(4):
            axis = functional.normalize(own @ axis @ own, dim=0)
        beyond = own @ axis > 0
        halves = [half for half in (group[beyond], group[~beyond]) if len(half)]
        for item in map(entry, halves) if len(halves) == 2 else [(0.0, first, group)]:
            heapq.heappush(heap, item)
    return [group for _, _, group in heap]


def _balance(features: Tensor, groups: list[Tensor], shares: Tensor) -> Tensor:
    """One cell of each group, so that together they best match the picture's means and squares."""
    mean, deviation = features.chunk(2, dim=1)
    deviation.square_().addcmul_(mean, mean)
    features.sub_(features.mean(0))
    features.div_(features.norm(dim=0).clamp(min=1e-30))
    chosen = [group[0] for group in groups]
    miss = shares @ features[torch.stack(chosen)]
    for _ in range(_SWEEPS):
        for index, (group, share) in enumerate(zip(groups, shares, strict=True)):
            options = features[group].sub_(features[chosen[index]]).mul_(share).add_(miss)
            best = options.norm(dim=1).argmin()
            chosen[index], miss = group[best], options[best]
    return torch.stack(chosen)
