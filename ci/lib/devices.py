"""Gives concurrent jobs, and each job's workers, disjoint devices through the vendor's mask."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

MASK = "OMNI_LANE_DEVICES"
"""This variable passes the name of the vendor's visibility variable on to pytest's workers."""

_MAX_DEVICES = 2
_WAIT_SECONDS = 1800
_POLL_SECONDS = 0.2
_COUNT_DEVICES = """
import sys
from omni_core.api import OmniError
from omni_core.kernels.platforms import open_platform
try:
    selector = open_platform(sys.argv[1])
except OmniError as error:
    sys.exit(f"This lane needs its device, or --stand-in. {error}")
print("", selector.backend.visibility_variable, selector.platform.device_count())
"""


@contextmanager
def leased(backend: str, python: Sequence[str]) -> Iterator[int]:
    """Locks some free devices, hides the others from child processes, and yields the count."""
    command = [*python, "-c", _COUNT_DEVICES, backend]
    counted = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if counted.returncode:
        sys.exit(1)
    variable, count = counted.stdout.split()[-2:]  # Vendor libraries print too.
    mask = os.environ.get(variable)
    visible = mask.replace(" ", "").split(",") if mask else list(map(str, range(int(count))))
    with lease(backend, visible[: int(count)]) as locked:
        os.environ.update({variable: ",".join(locked), MASK: variable})
        yield len(locked)


@contextmanager
def lease(backend: str, visible: Sequence[str], most: int = _MAX_DEVICES) -> Iterator[list[str]]:
    """Waits for a free device, locks up to `most` of them, and yields their ids.

    The system releases a lock when its process ends, however it ends.
    """
    folder = Path(os.environ.get("OMNI_LANE_LOCKS", "/tmp"))
    deadline = time.monotonic() + _WAIT_SECONDS
    locked: list[str] = []
    with ExitStack() as stack:
        while True:
            for device in visible:
                if len(locked) == most:
                    break
                lock = _try_lock(folder / f"omni-{backend}-{quote(device, safe='')}.lock")
                if lock is not None:
                    stack.callback(os.close, lock)
                    locked.append(device)
            if locked:
                break
            if time.monotonic() > deadline:
                sys.exit(f"Other jobs have held every {backend} device for {_WAIT_SECONDS} s.")
            time.sleep(_POLL_SECONDS)
        yield locked


def _try_lock(path: Path) -> int | None:
    lock = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def narrow_to_worker() -> None:
    """Leaves a pytest-xdist worker with one device. Call it before anything opens a device.

    If there are more workers than devices, they take the devices in turn.
    """
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    variable = os.environ.get(MASK)
    if worker and variable:
        locked = os.environ[variable].split(",")
        os.environ[variable] = locked[int(worker.removeprefix("gw")) % len(locked)]
