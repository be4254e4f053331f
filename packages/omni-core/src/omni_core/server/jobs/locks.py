"""Locks a job store's folder against other servers.

This calls `flock` on the folder itself, because that is the lock that servers of earlier releases
hold, and they must still exclude this one. filelock cannot take it: it opens its path for writing,
which a folder refuses. Shared stores also need an exclusive lock that can become a shared one.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def lock_parent(folder: Path) -> Iterator[None]:
    """Locks the parent folder, so a server that opens a shared store waits for any migration."""
    parent = os.open(folder.parent, os.O_RDONLY)
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        yield
    finally:
        os.close(parent)


def lock_folder(descriptor: int, may_share: bool) -> bool:
    """Locks an open folder, and says whether this process has it to itself.

    It raises `BlockingIOError` if another server holds the folder, unless both may share it.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not may_share:
            raise
        share_folder(descriptor)
        return False
    return True


def share_folder(descriptor: int) -> None:
    """Takes a shared lock on an open folder, in place of any exclusive one that it holds."""
    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
