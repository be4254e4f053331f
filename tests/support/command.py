"""Runs `omni generate` in the test's own process."""

import os
from contextlib import contextmanager
from pathlib import Path

from omni_core.cli import main


@contextmanager
def piped(data):
    """Makes these bytes the standard input of this process."""
    Path("stdin.txt").write_bytes(data)
    before = os.dup(0)
    try:
        with Path("stdin.txt").open("rb") as file:
            os.dup2(file.fileno(), 0)
        yield
    finally:
        os.dup2(before, 0)
        os.close(before)


def generate(*arguments):
    return main(["generate", *map(str, arguments)])
