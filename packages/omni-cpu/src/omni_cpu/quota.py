"""Keeps the number of threads within a container's quota of processor time.

torch counts the machine's cores. With more threads than its quota, a container is stopped for most
of each period, and the threads that are left spin while they wait for the others.
"""

import logging
import os

import psutil
import torch

from omni_core.plugin import Host
from omni_core.plugin.container import cpu_quota

log = logging.getLogger("omni_core")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def keep_within_quota(host: Host) -> None:
    """Lowers torch's number of threads to the quota's whole cores, unless the user has set it."""
    quota = cpu_quota(host)
    if quota is None or any(map(host.environment.get, _THREAD_VARIABLES)):
        return
    threads, allowed = torch.get_num_threads(), max(int(quota), 1)
    if threads > allowed and threads in _default_thread_counts():
        log.info("Using %d threads, since the CPU quota is %g cores.", allowed, quota)
        torch.set_num_threads(allowed)


def _default_thread_counts() -> set[int]:
    """Returns the counts that torch may have chosen itself. It does not say if it was told one.

    Depending on its build it counts cores or hardware threads, of the machine or of this process.
    """
    logical = os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    visible = len(os.sched_getaffinity(0))  # Only Linux has quotas, and it has this function.
    return {logical, physical, visible, visible * physical // logical}
