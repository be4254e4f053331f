"""Carries torch's per-thread settings from the caller's thread to the one that computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch


class ThreadState(NamedTuple):
    """A ThreadState holds what torch keeps for each thread, and so must follow a request."""

    threads: int
    autocast: tuple[tuple[str, torch.dtype], ...]
    """The device types on which autocast is on, each with its dtype."""

    @classmethod
    def here(cls) -> "ThreadState":
        """Returns the calling thread's settings."""
        device_types = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
        autocast = tuple(
            (device_type, torch.get_autocast_dtype(device_type))
            for device_type in sorted(device_types)
            if torch.is_autocast_enabled(device_type)
        )
        return cls(torch.get_num_threads(), autocast)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Runs the `with` block under these settings, and without gradients."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        with ExitStack() as stack, torch.no_grad():
            for device_type, dtype in self.autocast:
                stack.enter_context(torch.autocast(device_type, dtype))
            yield
