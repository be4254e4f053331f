"""Decides which of the discovered backends runs."""

from collections.abc import Sequence

from omni_core.plugin.discovery import Candidate, detected_hardware, discover, known_backends
from omni_core.plugin.errors import InputError, OmniError, unknown
from omni_core.plugin.host import Host
from omni_core.plugin.record import Backend

HOW_TO_CHOOSE = "--platform (or OMNI_PLATFORM, or the `platform` argument)"


def choose(candidates: Sequence[Candidate], host: Host, requested: str | None) -> Candidate:
    """Raises rather than leave detected hardware unused, or pick between equals."""
    if requested is not None:
        candidate = installed(candidates, requested)
        if not candidate.available:
            raise OmniError(candidate.problem)
        return candidate
    usable = [candidate for candidate in candidates if candidate.available]
    accelerated = any(_rank(candidate)[0] for candidate in usable)
    hardware = detected_hardware(host)
    for candidate in candidates:
        if candidate.record is None:
            idle = candidate.name in hardware
        else:
            idle = candidate.finding.present and _rank(candidate)[0] and not accelerated
        if idle:
            raise OmniError(f"{candidate.problem} {without_it(candidates, candidate)}")
    return best(usable)


def best(usable: Sequence[Candidate]) -> Candidate:
    top = max(map(_rank, usable))
    tied = [candidate for candidate in usable if _rank(candidate) == top]
    if len(tied) > 1:
        names = " and ".join(repr(candidate.name) for candidate in tied)
        raise InputError(f"Backends {names} are equally preferred. Pick one with {HOW_TO_CHOOSE}.")
    return tied[0]


def without_it(candidates: Sequence[Candidate], failed: Candidate) -> str:
    others = ", ".join(c.name for c in candidates if c.available and c is not failed)
    return f"To run without it, set {HOW_TO_CHOOSE} to one of: {others}."


def notices(candidates: Sequence[Candidate], host: Host) -> list[str]:
    """What the user should hear about, though it stops nothing."""
    troubled = [c for c in candidates if not c.record or (c.finding.present and not c.available)]
    return [candidate.problem for candidate in troubled] + missing_backends(candidates, host)


def missing_backends(candidates: Sequence[Candidate], host: Host) -> list[str]:
    installed = {candidate.name for candidate in candidates}
    return [
        f"This machine has {hardware}, but no backend for it: install `omni-core[{name}]`."
        for name, hardware in detected_hardware(host).items()
        if name not in installed
    ]


def installed(candidates: Sequence[Candidate], name: str) -> Candidate:
    """The backend of that name, whose record loads. Its hardware may be absent."""
    candidate = {candidate.name: candidate for candidate in candidates}.get(name)
    if candidate is None and name in known_backends():
        raise InputError(f"Platform {name!r} is not installed. Install `omni-core[{name}]`.")
    if candidate is None:
        raise unknown("platform", name, (candidate.name for candidate in candidates))
    if candidate.record is None:
        raise OmniError(candidate.problem)
    return candidate


def record_of(name: str) -> Backend:
    """Of an installed backend, whose hardware may be on another machine."""
    record = installed(discover(Host()), name).record
    assert record is not None
    return record


def _rank(candidate: Candidate) -> tuple[bool, int]:
    assert candidate.record is not None
    return candidate.record.device_type != "cpu", candidate.record.priority
