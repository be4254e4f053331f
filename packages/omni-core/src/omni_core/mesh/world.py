"""Joins a replica's ranks, and forms their teams."""

import os
import socket
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

from omni_core.config.parallel import KEYS, Parallel, RankAssignment
from omni_core.mesh.rank_group import RankGroup

# A rank waits as long as the pipeline is idle. Its supervisor is what notices a hang.
_FOR_EVER = timedelta(days=3650)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """By default, a rank that is alone."""

    parallel: Parallel = field(default_factory=Parallel)
    control: RankGroup = field(default_factory=RankGroup)
    """All of them, for Python values and tensors on the host."""
    ulysses: RankGroup = field(default_factory=RankGroup)
    pipeline: RankGroup = field(default_factory=RankGroup)
    cfg: RankGroup = field(default_factory=RankGroup)
    vae: RankGroup = field(default_factory=RankGroup)
    weights: RankGroup = field(default_factory=RankGroup)
    """Those that run the same blocks at the same time, and so can hold a share of each."""

    @property
    def degrees(self) -> dict[str, int]:
        """Those over 1, by their keys."""
        return {key: n for name, key in KEYS.items() if (n := getattr(self, name).size) > 1}

    @property
    def teams(self) -> tuple[RankGroup, ...]:
        return self.control, self.ulysses, self.pipeline, self.cfg, self.vae, self.weights


def join(parallel: Parallel, seat: RankAssignment | None, backend: str) -> Mesh:
    """`backend` is the platform's, by its name in torch.distributed."""
    if seat is None:
        return Mesh()
    size, rank = parallel.size, seat.rank
    store = _store(seat.rendezvous)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_FOR_EVER)
    return form_teams(parallel, backend)


def form_teams(parallel: Parallel, backend: str) -> Mesh:
    size, rank = parallel.size, dist.get_rank()

    def team(*rows: list[int]) -> RankGroup:
        groups = [dist.new_group(row, _FOR_EVER, backend) if len(row) > 1 else None for row in rows]
        return next(
            RankGroup(row, rank, own) for row, own in zip(rows, groups, strict=True) if rank in row
        )

    def along(*axes: int) -> RankGroup:
        moved = grid.movedim(axes, tuple(range(-len(axes), 0)))
        return team(*moved.flatten(-len(axes)).flatten(0, -2).tolist())

    # Ranks that only the VAE needs each run the whole denoiser, and make the first axis.
    grid = torch.arange(size).view(-1, parallel.cfg, parallel.pipeline, parallel.ulysses)
    return Mesh(
        parallel=parallel,
        control=RankGroup(range(size), rank, dist.new_group(None, _FOR_EVER, "gloo")),
        ulysses=along(3),
        pipeline=along(2),
        cfg=along(1),
        vae=team(*torch.arange(size).view(-1, parallel.vae).tolist()),
        weights=along(0, 1, 3),
    )


def _store(rendezvous: str) -> Any:
    if rendezvous.startswith("file://"):
        _use_interface_towards("127.0.0.1")
        return dist.FileStore(rendezvous.removeprefix("file://"), -1)  # type: ignore[attr-defined]
    where = urlsplit(rendezvous)
    _use_interface_towards(host := str(where.hostname))
    return dist.TCPStore(host, int(where.port or 0))  # type: ignore[attr-defined]


def _use_interface_towards(host: str) -> None:
    """gloo would take the one that the machine's name resolves to, which may be any."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # It only picks a route, and sends nothing.
        address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
