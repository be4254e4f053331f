"""A worker process's entry. It takes its cores, and ties itself to its parent, before any import
that is slow or reads the devices."""

import fcntl
import os
import signal
import sys


def main(control: str, lifeline: str, *cores: str) -> None:
    if hasattr(fcntl, "F_SETSIG"):
        # The system then kills this process group when the parent's end closes, even if it hangs.
        fcntl.fcntl(int(lifeline), fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(int(lifeline), fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(int(lifeline), fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        try:
            os.read(int(lifeline), 1)
            return  # It had closed already.
        except BlockingIOError:
            pass
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cores))
    os.set_inheritable(int(control), False)

    from omni_core.runtime.executors.serving import serve

    serve(int(control))


if __name__ == "__main__":
    main(*sys.argv[1:])
