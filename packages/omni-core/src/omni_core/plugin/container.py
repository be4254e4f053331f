"""Reads the limits that a container, or systemd, puts on this process's memory and CPU time."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from omni_core.plugin.host import Host


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps a group's figures for memory."""

    limit: str
    usage: str
    totals_prefix: str
    """It starts the names in memory.stat that count the group's descendants too."""


_MEMORY_FILES = {
    2: _CgroupFiles("memory.max", "memory.current", ""),
    1: _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def within_limits(host: Host, free: int, total: int) -> tuple[int, int]:
    """Lowers the machine's free and total bytes to those of the tightest enclosing cgroup."""
    for folder, version in _enclosing_groups(host, "memory"):
        files = _MEMORY_FILES[version]
        limit = host.read(f"{folder}/{files.limit}")
        if not limit.isdecimal():  # It is "max" for a group that has none.
            continue
        usage = int(host.read(f"{folder}/{files.usage}") or 0)
        # Usage includes cached files, which the kernel drops when it needs the room.
        used = max(usage - _cached_file_bytes(host, folder, files.totals_prefix), 0)
        free = min(free, max(int(limit) - used, 0))
        total = min(total, int(limit))
    return free, total


def cpu_quota(host: Host) -> float | None:
    """Returns how many cores' time the tightest enclosing cgroup allows, or None for no limit."""
    quotas = []
    for folder, version in _enclosing_groups(host, "cpu"):
        if version == 2:
            quota, _, period = host.read(f"{folder}/cpu.max").partition(" ")
        else:
            quota = host.read(f"{folder}/cpu.cfs_quota_us")
            period = host.read(f"{folder}/cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():  # It is "max" or -1 for a group that has none.
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _cached_file_bytes(host: Host, folder: str, prefix: str) -> int:
    cached = 0
    for line in host.read(f"{folder}/memory.stat").splitlines():
        name, _, count = line.partition(" ")
        if name in (f"{prefix}active_file", f"{prefix}inactive_file"):
            cached += int(count)
    return cached


def _enclosing_groups(host: Host, controller: str) -> Iterator[tuple[str, int]]:
    """Yields the folder and the version of this process's cgroup, and of each of its parents."""
    for line in host.read("/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = f"/sys/fs/cgroup/{controller}" if controllers else "/sys/fs/cgroup"
            # Inside a container its own group is often mounted as the root.
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                yield f"{mount}{group}", 1 if controllers else 2
