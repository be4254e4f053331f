"""What all checks share: the backend that they run on, and the ways in which they can end."""

import runpy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from omni_core.api import InputError, Platform
from omni_core.config.settings import resolve
from omni_core.kernels.platforms import open_platform, substitute
from omni_core.kernels.selection import Selector
from omni_core.plugin import Backend, Host
from omni_core.plugin.choice import installed
from omni_core.plugin.discovery import discover
from omni_core.plugin.errors import summarize
from omni_core.testing.simulated.memory import DEVICE_TYPE as SIMULATED_DEVICE_TYPE

DEFAULT_TIMEOUT = 600.0

ON_HARDWARE = "ran on hardware"
SIMULATED = "simulated"
ON_HOST_TENSORS = "stand-in"
"""The evidence of a stand-in that is not on the simulated device, and so cannot check placement."""


class UnavailableError(Exception):
    """The check could not run here, for instance because its kernel does not load."""


class NotExercisedError(Exception):
    """The check found no fault but never reached the plugin's own code, so it is no evidence."""


@dataclass(frozen=True)
class Subject:
    """A Subject is the opened backend that the checks run on."""

    record: Backend
    selector: Selector
    timeout: float = DEFAULT_TIMEOUT
    """How many seconds a stage may take to load, and then to return from each call."""
    evidence: str = ON_HARDWARE
    """What a pass shows: `ON_HARDWARE`, `SIMULATED` or `ON_HOST_TENSORS`."""

    @property
    def platform(self) -> Platform:
        """The backend's platform, or its stand-in."""
        return self.selector.platform

    @property
    def device(self) -> torch.device:
        """The device on which the checks compute."""
        return self.platform.device()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which models run on this backend by default."""
        dtype: torch.dtype = getattr(torch, resolve({}, self.selector.backend.defaults).dtype)
        return dtype

    def require_exercised(self, kernels_run: Iterable[str]) -> None:
        """Raises `NotExercisedError` unless one of these kernels is the backend's."""
        if {kernel.name for kernel in self.platform.kernels()}.isdisjoint(kernels_run):
            raise NotExercisedError("it called none of the backend's kernels")


@dataclass(frozen=True)
class Check:
    """A Check is one line of the conformance report."""

    name: str
    run: Callable[[Subject], str]
    """Runs the check. It returns a few words on what it covered, and raises if it does not pass."""
    kernel: str | None = None
    """The kernel for which a pass is evidence."""


def expect(condition: object, complaint: str) -> None:
    """Fails the check unless the condition holds. Unlike `assert`, it survives `python -O`."""
    if not condition:
        raise AssertionError(complaint)


def complaint_of(error: Exception) -> str:
    """Returns the words with which a failure is reported."""
    return str(error) if isinstance(error, AssertionError) and error.args else summarize(error)


@contextmanager
def failing_as(title: str) -> Iterator[None]:
    """Puts a title before any failure inside it, so that the report says which step failed."""
    try:
        yield
    except (UnavailableError, NotExercisedError):
        raise
    except Exception as error:
        raise AssertionError(f"{title}: {complaint_of(error)}") from error


def counted(number: int, noun: str) -> str:
    """Returns words such as "1 kernel" or "2 kernels"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def record_of(name: str) -> Backend:
    """Returns the record of an installed backend, whether or not its device is here."""
    record = installed(discover(Host()), name).record
    assert record is not None
    return record


@contextmanager
def open_subject(
    name: str, stand_in: Path | None, timeout: float = DEFAULT_TIMEOUT
) -> Iterator[Subject]:
    """Opens a backend on its device or on a stand-in.

    Inside the block, any code that asks for the backend by name gets this one, stand-in included.
    """
    record = record_of(name)
    with ExitStack() as stack:
        if stand_in is None:
            platform = open_platform(name).platform
            served_record = record
        else:
            provide = runpy.run_path(str(stand_in)).get("stand_in")
            if provide is None:
                raise InputError(f"{stand_in} has no `stand_in()` that yields a platform.")
            platform = stack.enter_context(provide())
            served_record = replace(record, device_type=platform.device_type)
        # On first use, omni would replace a wrong kernel with the reference, which would then pass.
        selector = Selector(served_record, platform, checks_first_use=False)
        stack.enter_context(substitute(selector))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        evidence = ON_HARDWARE if stand_in is None else ON_HOST_TENSORS
        if platform.device_type == SIMULATED_DEVICE_TYPE:
            evidence = SIMULATED
        yield Subject(record, selector, timeout, evidence)
