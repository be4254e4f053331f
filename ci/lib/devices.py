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
"""Holds the name of the vendor's variable."""

_MOST = 2
_WAIT_SECONDS = 1800
_LOOK = """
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
    """Masks every device but those that this job holds, and yields how many it does."""
    found = subprocess.run([*python, "-c", _LOOK, backend], stdout=subprocess.PIPE, text=True)
    if found.returncode:
        sys.exit(1)
    variable, count = found.stdout.split()[-2:]
    given = os.environ.get(variable)
    visible = given.replace(" ", "").split(",") if given else list(map(str, range(int(count))))
    with lease(backend, visible[: int(count)]) as held:
        os.environ.update({variable: ",".join(held), MASK: variable})
        yield len(held)


@contextmanager
def lease(backend: str, visible: Sequence[str], most: int = _MOST) -> Iterator[list[str]]:
    """The system releases a lock when its process ends, however it ends."""
    folder = Path(os.environ.get("OMNI_LANE_LOCKS", "/tmp"))
    deadline = time.monotonic() + _WAIT_SECONDS
    held: list[str] = []
    with ExitStack() as stack:
        while True:
            for device in visible:
                path = folder / f"omni-{backend}-{quote(device, safe='')}.lock"
                if len(held) < most and (lock := _try_lock(path)) is not None:
                    stack.callback(os.close, lock)
                    held.append(device)
            if held:
                break
            if time.monotonic() > deadline:
                sys.exit(f"Other jobs have held every {backend} device for {_WAIT_SECONDS} s.")
            time.sleep(0.2)
        yield held


def _try_lock(path: Path) -> int | None:
    lock = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def narrow_to_worker() -> None:
    """In a pytest-xdist worker, before anything opens a device."""
    worker, variable = os.environ.get("PYTEST_XDIST_WORKER"), os.environ.get(MASK)
    if worker and variable:
        held = os.environ[variable].split(",")
        os.environ[variable] = held[int(worker.removeprefix("gw"))]
