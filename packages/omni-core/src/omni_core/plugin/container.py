"""Reads the memory limit that a container, or systemd, puts on this process."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from omni_core.plugin.host import Host


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps a group's figures for memory."""

    mount: str
    limit: str
    usage: str
    totals_prefix: str
    """It starts the names in memory.stat that count the group's descendants too."""


_V2 = _CgroupFiles("/sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = _CgroupFiles(
    "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
)


def within_limits(host: Host, free: int, total: int) -> tuple[int, int]:
    """Lowers the machine's free and total bytes to those of the tightest enclosing cgroup."""
    for folder, files in _enclosing_groups(host):
        limit = host.read(f"{folder}/{files.limit}")
        if not limit.isdecimal():  # It is "max" for a group that has none.
            continue
        usage = int(host.read(f"{folder}/{files.usage}") or 0)
        # Usage includes cached files, which the kernel drops when it needs the room.
        used = max(usage - _cached_file_bytes(host, folder, files.totals_prefix), 0)
        free = min(free, max(int(limit) - used, 0))
        total = min(total, int(limit))
    return free, total


def _cached_file_bytes(host: Host, folder: str, prefix: str) -> int:
    cached = 0
    for line in host.read(f"{folder}/memory.stat").splitlines():
        name, _, count = line.partition(" ")
        if name in (f"{prefix}active_file", f"{prefix}inactive_file"):
            cached += int(count)
    return cached


def _enclosing_groups(host: Host) -> Iterator[tuple[str, _CgroupFiles]]:
    """Yields the folder of this process's cgroup for memory, and that of each of its parents."""
    for line in host.read("/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            files = _V1 if controllers else _V2
            # Inside a container its own group is often mounted as the root.
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                yield f"{files.mount}{group}", files
