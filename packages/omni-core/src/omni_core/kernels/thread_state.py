"""Carries torch's per-thread settings from the caller's thread to the one that computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch


class ThreadState(NamedTuple):
    """What torch keeps for each thread, and so must follow a request from one to the next."""

    threads: int
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def here(cls) -> "ThreadState":
        kinds = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
        casting = filter(torch.is_autocast_enabled, sorted(kinds))
        return cls(
            torch.get_num_threads(), tuple((k, torch.get_autocast_dtype(k)) for k in casting)
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        with ExitStack() as stack, torch.no_grad():
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield
