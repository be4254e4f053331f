"""Reads the memory limit that a container, or systemd, puts on this process."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from omni_core.plugin.host import Host

# For cgroups v2 and v1: the mount, the limit, the usage, and the prefix of totals in memory.stat.
_UNIFIED = "/sys/fs/cgroup", "memory.max", "memory.current", ""
_SEPARATE = "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def within_limits(host: Host, free: int, total: int) -> tuple[int, int]:
    """Lowers the machine's free and total bytes to those of the tightest enclosing group."""
    for folder, limit_file, usage_file, prefix in _groups(host):
        limit, usage = (host.read(f"{folder}/{name}") for name in (limit_file, usage_file))
        if not limit.isdecimal():
            continue
        stat = dict(
            line.partition(" ")[::2] for line in host.read(f"{folder}/memory.stat").split("\n")
        )
        # Usage includes cached files, which the kernel drops when it needs the room.
        cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        used = max(int(usage or 0) - cached, 0)
        free, total = min(free, max(int(limit) - used, 0)), min(total, int(limit))
    return free, total


def _groups(host: Host) -> Iterator[tuple[str, str, str, str]]:
    for line in host.read("/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            mount, limit, usage, prefix = _SEPARATE if controllers else _UNIFIED
            # Inside a container its own group is often mounted as the root.
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                yield f"{mount}{group}", limit, usage, prefix
