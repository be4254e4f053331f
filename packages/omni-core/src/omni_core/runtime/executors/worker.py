"""Is the entry point of a worker process.

It takes its cores, and ties itself to its parent, before any import that is slow or reads the
devices.
"""

import fcntl
import os
import signal
import sys


def main(control: str, lifeline: str, *cores: str) -> None:
    """Takes the descriptors of the control channel and the lifeline, and the cores to run on."""
    if hasattr(fcntl, "F_SETSIG"):
        _die_when_closed(int(lifeline))
        if _has_closed(int(lifeline)):
            return
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cores))
    os.set_inheritable(int(control), False)

    from omni_core.runtime.executors.serving import serve

    serve(int(control))


def _die_when_closed(lifeline: int) -> None:
    """Has the system kill this process group when the parent's end closes, even if it hangs."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _has_closed(lifeline: int) -> bool:
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return False
    return True


if __name__ == "__main__":
    main(*sys.argv[1:])
