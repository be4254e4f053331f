"""Counts what the simulated device is asked to do."""

from collections import Counter
from dataclasses import dataclass, field
from inspect import currentframe
from pathlib import Path
from types import FrameType

import torch

_PASSED_OVER = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
# These only pass a call on, so the line that called them is the one to report.
_FORWARDING = ("__torch_function__", "synchronize", "upload")


@dataclass
class DeviceCounts:
    """DeviceCounts say what all threads asked of the device inside one `counting()` block."""

    launches: Counter[str] = field(default_factory=Counter)
    """By the name of the operator or kernel. A graph's replay is one launch of "graph"."""
    replayed: Counter[str] = field(default_factory=Counter)
    """The operators and kernels that ran inside those replays."""
    waits: Counter[str] = field(default_factory=Counter)
    """The times that the host waited for the device, by cause and source line."""
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    peak: int = 0
    """The most bytes in use at once, with those that were in use when the block began."""


active_counts: list[DeviceCounts] = []
"""Those of each `counting()` block that is open."""


def count_launch(name: str) -> None:
    """Counts one launch of an operator or a kernel."""
    for counts in active_counts:
        counts.launches[name] += 1


def count_wait(cause: str) -> None:
    """Counts one wait, against the line that caused it."""
    for counts in active_counts:
        counts.waits[f"{cause} at {calling_line()}"] += 1


def count_transfer(size: int, is_upload: bool) -> None:
    """Counts one copy between the host and the device."""
    for counts in active_counts:
        if is_upload:
            counts.uploads += 1
            counts.uploaded_bytes += size
        else:
            counts.downloads += 1
            counts.downloaded_bytes += size


def calling_line() -> str:
    """Returns the innermost source line on the stack that is outside torch and this package."""
    frame: FrameType | None = currentframe()
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(_PASSED_OVER) and code.co_name not in _FORWARDING:
            path = code.co_filename.rpartition("site-packages/")[2].rpartition("/src/")[2]
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
