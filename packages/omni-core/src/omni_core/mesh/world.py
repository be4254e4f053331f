"""Joins a replica's ranks, and forms their groups."""

import os
import socket
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.mesh.rank_group import RankGroup

# A rank waits as long as the pipeline is idle. Its supervisor is what notices a hang.
_FOR_EVER = timedelta(days=3650)
_COPIES_AXIS, _CFG_AXIS, _PIPELINE_AXIS, _ULYSSES_AXIS, _TENSOR_AXIS = range(5)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """A Mesh holds one rank's group for each kind of parallelism. By default it is alone."""

    parallel: Parallel = field(default_factory=Parallel)
    control: RankGroup = field(default_factory=RankGroup)
    """All the ranks, for Python values and tensors on the host."""
    ulysses: RankGroup = field(default_factory=RankGroup)
    pipeline: RankGroup = field(default_factory=RankGroup)
    tensor: RankGroup = field(default_factory=RankGroup)
    cfg: RankGroup = field(default_factory=RankGroup)
    vae: RankGroup = field(default_factory=RankGroup)
    shards: RankGroup = field(default_factory=RankGroup)
    """The ranks that hold one copy of the denoiser between them, under HSDP."""
    weights: RankGroup = field(default_factory=RankGroup)
    """The ranks that run the same blocks at the same time, and so can hold a share of each."""

    @property
    def degrees(self) -> dict[str, int]:
        """Gives the parallel degrees that are over 1, by the deploy file's key names."""
        return self.parallel.as_config()

    @property
    def groups(self) -> tuple[RankGroup, ...]:
        """Lists all of its groups, in the same order on every rank."""
        denoisers = (self.ulysses, self.pipeline, self.tensor, self.cfg)
        return (self.control, *denoisers, self.vae, self.shards, self.weights)


def join(parallel: Parallel, assignment: RankAssignment | None, backend: str) -> Mesh:
    """Meets the replica's other ranks, if it has any, and returns this rank's groups.

    `backend` is the platform's, by its name in torch.distributed.
    """
    if assignment is None:
        return Mesh()
    dist.init_process_group(
        "gloo",
        store=_store(assignment.rendezvous),
        rank=assignment.rank,
        world_size=parallel.size,
        timeout=_FOR_EVER,
    )
    return form_groups(parallel, backend)


def form_groups(parallel: Parallel, backend: str) -> Mesh:
    """Divides ranks that have joined into a group for each kind of parallelism."""
    size = parallel.size
    rank = dist.get_rank()
    # Ranks that only the VAE or HSDP needs each run the whole denoiser, and make the first axis.
    degrees = (parallel.cfg, parallel.pipeline, parallel.ulysses, parallel.tensor)
    grid = torch.arange(size).view(-1, *degrees)

    def group_among(rows: list[list[int]]) -> RankGroup:
        """Makes a group of each row, which every rank must do, and returns this rank's."""
        groups: dict[int, tuple[list[int], Any]] = {}
        for row in rows:
            process_group = dist.new_group(row, _FOR_EVER, backend) if len(row) > 1 else None
            groups |= dict.fromkeys(row, (row, process_group))
        members, process_group = groups[rank]
        return RankGroup(members, rank, process_group)

    def group_along(*axes: int) -> RankGroup:
        """Returns the group of the ranks whose places in the grid differ only in these axes."""
        axes_last = grid.movedim(axes, tuple(range(-len(axes), 0)))
        return group_among(axes_last.flatten(-len(axes)).flatten(0, -2).tolist())

    return Mesh(
        parallel=parallel,
        control=RankGroup(range(size), rank, dist.new_group(None, _FOR_EVER, "gloo")),
        ulysses=group_along(_ULYSSES_AXIS),
        pipeline=group_along(_PIPELINE_AXIS),
        tensor=group_along(_TENSOR_AXIS),
        cfg=group_along(_CFG_AXIS),
        vae=group_among(torch.arange(size).view(-1, parallel.vae).tolist()),
        shards=group_among(torch.arange(size).view(-1, parallel.hsdp_shards).tolist()),
        weights=group_along(_COPIES_AXIS, _CFG_AXIS, _ULYSSES_AXIS),
    )


def _store(rendezvous: str) -> Any:
    if rendezvous.startswith("file://"):
        _use_interface_towards("127.0.0.1")
        return dist.FileStore(rendezvous.removeprefix("file://"), -1)  # type: ignore[attr-defined]
    url = urlsplit(rendezvous)
    host = str(url.hostname)
    _use_interface_towards(host)
    return dist.TCPStore(host, int(url.port or 0))  # type: ignore[attr-defined]


def _use_interface_towards(host: str) -> None:
    """Picks gloo's network interface. It would take the one that the machine's name leads to."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # It only picks a route, and sends nothing.
        address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
