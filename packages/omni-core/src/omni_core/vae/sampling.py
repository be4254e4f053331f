"""Picks a few patches of a picture, with weights, whose statistics stand for all of it.

A random sample does not do: in a trained decoder, one spot can hold half of the variance. So the
picture is cut into cells. The loudest cells, those with the largest activations, each stand for
themselves. The others are clustered, and one cell stands for each cluster.
"""

import heapq
import math

import torch
from torch import Tensor
from torch.nn import functional

_SWEEPS = 3  # How often each cluster's cell is chosen again.
_POWER_ITERATIONS = 4
_EDGE = 0.25  # The value of the feature that marks a cell at the picture's edge.
_PATCHES_PER_LOUD_CELL = 3  # So a third of the patches go to the loudest cells.


@torch.no_grad()
def representatives(x: Tensor, side: int, count: int, is_pixels: bool) -> tuple[Tensor, Tensor]:
    """Returns the patches' top left corners, as [count, 2], and their shares of the picture.

    Both are on the host. `is_pixels` says that `x` has been through no layer yet.
    """
    height, width = x.shape[-2:]
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    tops = (torch.arange(rows, device="cpu") * height // rows).clamp(max=height - side)
    lefts = (torch.arange(columns, device="cpu") * width // columns).clamp(max=width - side)
    bands = [_cell_features(x[0, :, top : top + side], columns) for top in tops.tolist()]
    features = torch.cat(bands).cpu().nan_to_num_()
    with torch.autocast("cpu", enabled=False):
        if is_pixels:
            features = _with_surroundings(features, rows, columns)
        by_loudness = _loudness(features, rows, columns).argsort(descending=True, stable=True)
        loud_count = min(count // _PATCHES_PER_LOUD_CELL, len(by_loudness) - 1)
        loud, quiet = by_loudness.tensor_split([loud_count])
        clusters = [*loud[:, None], *_cluster(features, quiet, count - len(loud))]
        shares = features.new_tensor([len(cluster) / len(features) for cluster in clusters])
        chosen = _choose_cells(features, clusters, shares)
    return torch.stack([tops[chosen // columns], lefts[chosen % columns]], dim=1), shares


def _cell_features(band: Tensor, columns: int) -> Tensor:
    """Returns a row for each cell of a band: its channels' means, and then their deviations."""
    band = band.float()
    mean = functional.adaptive_avg_pool2d(band, (1, columns))[:, 0]
    mean_square = functional.adaptive_avg_pool2d(band**2, (1, columns))[:, 0]
    return torch.cat([mean, (mean_square - mean**2).clamp(min=0).sqrt()]).T


def _with_surroundings(features: Tensor, rows: int, columns: int) -> Tensor:
    """Adds each cell's neighbourhood, and the edges that it touches, to its features.

    On a flat background, only these mark a cell at an edge, or beside the subject.
    """
    mean, deviation = features.T.unflatten(1, (rows, columns)).chunk(2)
    mean = mean - mean.flatten(1).median(dim=1).values[:, None, None]
    edges = mean.new_zeros(4, rows, columns)
    edges[0, 0] = edges[1, -1] = edges[2, :, 0] = edges[3, :, -1] = _EDGE
    nearby = functional.avg_pool2d(torch.cat([mean, deviation]), 3, stride=1, padding=1)
    nearby_mean, nearby_deviation = nearby.chunk(2)
    means = [mean, nearby_mean, edges]
    deviations = [deviation, nearby_deviation, torch.zeros_like(edges)]
    return torch.cat(means + deviations).flatten(1).T.clone()


def _loudness(features: Tensor, rows: int, columns: int) -> Tensor:
    """Returns how likely each cell is to hold much of the variance at a later layer.

    Such spots grow from the largest activations, and spread to the cells around them.
    """
    size = features.norm(dim=1).view(1, rows, columns)
    excess = (size - size.median()).clamp(min=0)
    nearby = functional.avg_pool2d(excess, 3, stride=1, padding=1, divisor_override=4)
    return torch.flatten(excess + nearby)


def _cluster(features: Tensor, cells: Tensor, count: int) -> list[Tensor]:
    """Returns up to `count` clusters. It keeps splitting the most scattered along its main axis."""

    def centered(cluster: Tensor) -> Tensor:
        members = features[cluster]
        return members.sub_(members.mean(0))

    def heap_entry(cluster: Tensor) -> tuple[float, int, Tensor]:
        # The first cell breaks ties, so that tensors are never compared.
        return -float(centered(cluster).norm()), int(cluster[0]), cluster

    heap = [heap_entry(cells)]
    while len(heap) < count and heap[0][0] < 0:
        _, first_cell, cluster = heapq.heappop(heap)
        offsets = centered(cluster)
        axis = offsets[offsets.norm(dim=1).argmax()]
        for _ in range(_POWER_ITERATIONS):
            axis = functional.normalize(offsets @ axis @ offsets, dim=0)
        is_beyond = offsets @ axis > 0
        if is_beyond.any() and not is_beyond.all():
            heapq.heappush(heap, heap_entry(cluster[is_beyond]))
            heapq.heappush(heap, heap_entry(cluster[~is_beyond]))
        else:  # It cannot be split, so it counts as not scattered.
            heapq.heappush(heap, (0.0, first_cell, cluster))
    return [cluster for _, _, cluster in heap]


def _choose_cells(features: Tensor, clusters: list[Tensor], shares: Tensor) -> Tensor:
    """Returns a cell of each cluster, so that together they best match the picture's moments.

    It overwrites the features with standardized means and mean squares.
    """
    mean, deviation = features.chunk(2, dim=1)
    deviation.square_().addcmul_(mean, mean)
    features.sub_(features.mean(0))
    features.div_(features.norm(dim=0).clamp(min=1e-30))
    chosen = [cluster[0] for cluster in clusters]
    error = shares @ features[torch.stack(chosen)]
    for _ in range(_SWEEPS):
        for index, (cluster, share) in enumerate(zip(clusters, shares, strict=True)):
            # What the error would be, with each of the cluster's cells in place of the chosen one.
            errors = features[cluster].sub_(features[chosen[index]]).mul_(share).add_(error)
            best = errors.norm(dim=1).argmin()
            chosen[index] = cluster[best]
            error = errors[best]
    return torch.stack(chosen)
