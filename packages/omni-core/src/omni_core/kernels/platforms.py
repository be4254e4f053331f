"""Opens a chosen backend in this process. A process opens each backend once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from omni_core.api import OmniError, Platform
from omni_core.kernels.selection import Selector
from omni_core.plugin import Backend, Host
from omni_core.plugin.choice import best, choose, how_to_run_without, notices
from omni_core.plugin.discovery import Candidate, discover
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

_substitutes: dict[str | None, Selector] = {}


@cache
def open_platform(requested: str | None) -> Selector:
    """Returns the selector of the platform of that name, or else of the best one here."""
    if requested in _substitutes:
        return _substitutes[requested]
    chosen = choose(_candidates(), Host(), requested)
    if requested is not None:
        return _open(chosen.name)
    for notice in notices(_candidates(), Host()):
        log.warning(notice)
    assert chosen.record is not None
    if chosen.record.device_type == "cpu":
        return _best_for("cpu")
    try:
        return _open(chosen.name)
    except OmniError as error:
        raise OmniError(f"{error} {how_to_run_without(_candidates(), chosen)}") from error


@cache
def selector_for(requested: str | None, device_type: str) -> Selector:
    """Returns the requested platform's selector, or else the best for this type of device."""
    selector = open_platform(requested)
    if requested is None and selector.backend.device_type != device_type:
        return _best_for(device_type)
    return selector


@contextmanager
def substitute(selector: Selector) -> Iterator[None]:
    """Has this selector serve whatever asks for its backend by name. It is for tests."""
    _substitutes[selector.backend.name] = selector
    try:
        open_platform.cache_clear()
        selector_for.cache_clear()
        yield
    finally:
        del _substitutes[selector.backend.name]
        open_platform.cache_clear()
        selector_for.cache_clear()


def forget_backends() -> None:
    """Has the next request discover and open its backend anew. It is for tests."""
    for remembered in (open_platform, selector_for, _candidates, _best_for, _open):
        remembered.cache_clear()


def start_backend(backend: Backend) -> Selector:
    """Creates a backend's platform, confirms that its device works, and returns its selector."""
    platform = backend.factory()
    if not isinstance(platform, Platform):
        raise OmniError(f"its factory returned {platform!r}, not an omni_core.api.Platform")
    platform.confirm()
    return Selector(backend, platform)


@cache
def _candidates() -> list[Candidate]:
    return discover(Host())


@cache
def _best_for(device_type: str) -> Selector:
    """Opens the best backend for a type of device, or the reference if none starts."""
    usable = [
        candidate
        for candidate in _candidates()
        if candidate.available and candidate.record and candidate.record.device_type == device_type
    ]
    while usable:
        chosen = best(usable)
        try:
            return _open(chosen.name)
        except OmniError as error:
            if device_type != "cpu":
                raise
            # The next backend uses the same CPU, so falling back leaves no hardware idle.
            log.warning("%s", error)
            usable.remove(chosen)
    return _open("reference")


@cache
def _open(name: str) -> Selector:
    candidate = choose(_candidates(), Host(), name)
    assert candidate.record is not None
    try:
        return start_backend(candidate.record)
    except (Exception, SystemExit) as error:
        raise OmniError(
            f"Backend {name!r} ({candidate.package} {candidate.version}) failed to start: "
            f"{summarize(error).rstrip('.')}."
        ) from error
