"""Opens the backend under test, on its device or on a stand-in."""

import runpy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from omni_core.api import InputError, Platform
from omni_core.kernels.platforms import open_platform, substitute
from omni_core.kernels.selection import Selector
from omni_core.plugin import Backend, Host
from omni_core.plugin.choice import installed
from omni_core.plugin.discovery import discover


class UnavailableError(Exception):
    """The kernel cannot run here, so it was not checked."""


@dataclass(frozen=True)
class Subject:
    record: Backend
    selector: Selector

    @property
    def platform(self) -> Platform:
        return self.selector.platform

    @property
    def device(self) -> torch.device:
        return self.platform.device()


def expect(condition: object, complaint: str) -> None:
    if not condition:  # Not `assert`, which `python -O` would remove.
        raise AssertionError(complaint)


def record_of(name: str) -> Backend:
    record = installed(discover(Host()), name).record
    assert record is not None
    return record


@contextmanager
def open_subject(name: str, stand_in: Path | None) -> Iterator[Subject]:
    record = record_of(name)
    with ExitStack() as stack:
        if stand_in is None:
            platform = open_platform(name).platform
        else:
            provide = runpy.run_path(str(stand_in)).get("stand_in")
            if provide is None:
                raise InputError(f"{stand_in} has no `stand_in()` that yields a platform.")
            platform = stack.enter_context(provide())
        served = replace(record, device_type=platform.device_type) if stand_in else record
        # The check on first use would hide a wrong kernel behind the reference.
        selector = Selector(served, platform, checks_first_use=False)
        stack.enter_context(substitute(selector))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        yield Subject(record, selector)
